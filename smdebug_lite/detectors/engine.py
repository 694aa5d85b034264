"""One pass over a run for any number of rules, in as many stretches as the run arrives in.

A tensor is read once per step, when the first rule asks for its value, and is let go unless a rule
keeps it. A rule that raises ends with the status Error, and the others go on.

A tensor is read once per step, and one earlier step is kept for the rules that compare. Most values
are cleared by a quick sum or by their first elements; any that come near a threshold are computed
again in double precision.
"""

from __future__ import annotations

import dataclasses
import heapq
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from smdebug_lite.detectors.detector import Detector, counted
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.detectors.following import Pace, follow
from smdebug_lite.detectors.profiles import Samples, Spans
from smdebug_lite.detectors.source import Saved, Source, in_written_order
from smdebug_lite.exceptions import DamagedRecord, SMDebugError
from smdebug_lite.trials.saved_steps import Names

Route = list[tuple[str, list[Detector]]]

# Gets the saved steps done, and how many there are so far.
OnProgress = Callable[[int, int], None]


class Engine:
    """Calls `on_finding` with each rule's answer, and with what a rule tells before that."""

    def __init__(
        self,
        source: Source,
        detectors: Sequence[Detector],
        on_finding: Callable[[Detector, Finding], None] = lambda detector, finding: None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.source = source
        self._detectors = list(detectors)
        self._active = list(detectors)
        self._on_progress = on_progress
        self._step, self._steps_done = -1, 0
        self._routes: dict[Names, Route] = {}
        self._with_tensors: set[Detector] = set()
        # For each rule and each series that it wants, how many values it has been shown.
        self._positions: dict[Detector, dict[tuple[str, str], int]] = {}
        self._series_known = 0
        self._unread: dict[Detector, tuple[int, str]] = {}
        self._samples, self._spans = Samples(source.profiler_dir), Spans(source.profiler_dir)
        for detector in detectors:
            detector.source, detector.tell = source, partial(on_finding, detector)
            self._call(detector, detector.begin)

    @property
    def done(self) -> bool:
        """Whether the job has ended, or every rule has its answer."""
        return self.source.ended or not self._active

    @property
    def damaged_profiles(self) -> set[Path]:
        """The profiler's files that could not be read."""
        return self._samples.damaged | self._spans.damaged

    def advance(self, job_is_gone: bool = False) -> None:
        """Show the rules what the job has written since the last call."""
        self.source.refresh(job_is_gone)
        with np.errstate(all="ignore"):
            self._find_series()
            # Noted now, since a user's rule may refresh the trial meanwhile.
            steps, complete = self.source.steps_after(self._step), self.source.complete_up_to()
            total = self._steps_done + len(steps)
            for step in steps:
                if not self._active:
                    break
                self._show_scalars(self._positions, step - 1)
                self._show_step(step)
                self._step, self._steps_done = step, self._steps_done + 1
                if self._on_progress:
                    self._on_progress(self._steps_done, total)
            self._show_scalars(self._positions, complete)
            self._show_latest_scalars()
            self._show_profiles(last=self.source.ended)
            for detector in list(self._active):
                self._call(detector, detector.caught_up)

    def follow(
        self,
        job_is_gone: threading.Event | None = None,
        until: Callable[[], bool] = bool,
        pace: Pace | None = None,
    ) -> None:
        """Advance until it is `done`, or `until()` is true, which is asked after each advance."""

        def look() -> bool:
            self.advance()
            return until() or self.done

        follow(self.source, look, pace or Pace(), job_is_gone)
        if job_is_gone and job_is_gone.is_set():
            self.advance(job_is_gone=True)

    def finish(self) -> list[Finding]:
        """Have the remaining rules answer from what they have seen. Gives their findings."""
        with np.errstate(all="ignore"):
            self._show_profiles(last=True)
            for detector in list(self._active):
                self._call(detector, detector.finish)
                self._call(detector, detector.judge_suspects)
                self._call(detector, self._conclude, detector)
        return [finding for detector in self._detectors for finding in detector.findings()]

    def _show_step(self, step: int) -> None:
        source = self.source
        for worker, part in source.parts(step).items():
            route = self._routes.get(part.names)
            for name, detectors in self._route(part.names) if route is None else route:
                self._show(source.saved(name, worker, part), detectors)
        self._end_step(self._active, step)
        source.reader.end_step()

    def _show(self, tensor: Saved, detectors: Iterable[Detector]) -> None:
        for detector in detectors:
            if detector.finding is None:
                try:
                    detector.look(tensor)
                except DamagedRecord as error:
                    number, first = self._unread.get(detector, (0, str(error)))
                    self._unread[detector] = number + 1, first
                except Exception as error:
                    self._fail(detector, error, tensor.at.step, tensor.name)
                if detector.finding is not None:
                    self._retire(detector, detector.finding)

    def _end_step(self, detectors: Iterable[Detector], step: int) -> None:
        for detector in list(detectors):
            self._call(detector, detector.end_step, step, step=step)
            if detector.suspects:
                self._call(detector, detector.judge_suspects, step=step)

    def _route(self, names: Names) -> Route:
        route = self._routes[names] = []
        for name in in_written_order(names):
            if wanting := [d for d in list(self._active) if self._call(d, d.wants, name)]:
                route.append((name, wanting))
                self._with_tensors.update(wanting)
        return route

    def _find_series(self) -> None:
        scalars = self.source.run.scalars
        keys = [(name, worker) for name in sorted(scalars) for worker in scalars[name]]
        for detector in list(self._active) if len(keys) != self._series_known else ():
            for key in keys:
                if self._call(detector, detector.wants, key[0]):
                    self._positions.setdefault(detector, {}).setdefault(key, 0)
        self._series_known = len(keys)

    def _show_scalars(self, detectors: Iterable[Detector], up_to: float) -> None:
        for detector in list(detectors):
            positions = self._positions[detector]
            each = [self._scalars(positions, key, up_to) for key in sorted(positions)]
            for step, values in groupby(heapq.merge(*each, key=_step_of), _step_of):
                for value in values:
                    self._show(value, (detector,))
                self._end_step((detector,), step)
                if detector.finding:
                    break

    def _scalars(
        self, positions: dict[tuple[str, str], int], key: tuple[str, str], up_to: float
    ) -> Iterator[Saved]:
        for value in self.source.scalars(*key, positions[key], up_to):
            positions[key] += 1
            yield value

    def _show_latest_scalars(self) -> None:
        """A rule that reads scalars alone need not wait for the next saved step."""
        run = self.source.run
        eager = [detector for detector in self._positions if detector not in self._with_tensors]
        if eager and run.job.num_workers == 1 and not self.source.ended:
            latest = max(series.last_step for series in run.all_series())
            self._show_scalars(eager, latest - 1)

    def _show_profiles(self, last: bool) -> None:
        feeds: list[tuple[str, Callable[[bool], Iterator[Any]]]]
        feeds = [("span", self._spans.new), ("sample", self._samples.new)]
        for kind, new in feeds:
            readers = [(d, getattr(d, kind)) for d in self._active if getattr(d, f"reads_{kind}s")]
            try:
                for item in new(last) if readers else ():
                    for detector, take in readers:
                        self._call(detector, take, item)
            except (SMDebugError, OSError) as error:
                for detector, _ in readers:
                    self._fail(detector, error)

    def _conclude(self, detector: Detector) -> None:
        detector.finding = detector.conclude()
        if detector in self._unread:
            number, first = self._unread[detector]
            message = f"{counted(number, 'value')} could not be read, and went unchecked. {first}"
            advice = "Copy the run again, if this is a copy."
            detector.finding = detector.answer(Status.ERROR, message, advice)

    def _call(
        self, detector: Detector, method: Callable[..., Any], *args: Any, step: int | None = None
    ) -> Any:
        if detector.finding is not None:
            return None
        try:
            result = method(*args)
        except (Exception, SystemExit) as error:  # A user's rule may call sys.exit.
            self._fail(detector, error, step)
            return None
        if detector.finding is not None:
            self._retire(detector, detector.finding)
        return result

    def _fail(
        self,
        detector: Detector,
        error: BaseException,
        step: int | None = None,
        where: str | None = None,
    ) -> None:
        if detector.finding is None:
            finding = error_finding(detector, error)
            detector.finding = dataclasses.replace(finding, step=step, where=where)
            self._retire(detector, detector.finding)

    def _retire(self, detector: Detector, finding: Finding) -> None:
        if detector in self._active:
            self._active.remove(detector)
            self._positions.pop(detector, None)
            detector.kept.clear()
            detector.announce(finding)


def error_finding(detector: Detector, error: BaseException) -> Finding:
    """What a rule's failure is reported as."""
    if isinstance(error, SMDebugError):
        return detector.answer(Status.ERROR, str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return detector.answer(
        Status.ERROR,
        f"The rule raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}).",
        "The other rules are not affected. The whole traceback is in the JSON, under evidence.",
        traceback="".join(traceback.format_exception(error)),
    )


def _step_of(value: Saved) -> int:
    return value.at.step
