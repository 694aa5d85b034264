"""Rules on whether a job gets going, and keeps going. They also fire when nothing arrives."""

from __future__ import annotations

from smdebug_lite.detectors.builtin.system import TO_PROFILE, ProfilerRule
from smdebug_lite.detectors.detector import Detector, flag, number, text
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.detectors.profiles import step_mode, step_of
from smdebug_lite.detectors.source import Source
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.index import StepIndex
from smdebug_lite.storage.system_file import list_system_files
from smdebug_lite.storage.trace_reader import TraceEvent

# A file dated this long after its job's end has been copied, and its date says nothing.
_COPIED_AFTER_US = 2_000_000


def appeared_us(source: Source, attempts: list[Attempt], step: int, worker: str) -> int | None:
    """When a saved step was published; in a copy that has lost its dates, when it began."""
    key = layout.index_file(step, worker)
    end_us = attempts[-1].end_us if attempts else None
    try:
        dated_us = source.store.modified_us(key)
        if end_us is None or dated_us <= max(a.end_us or 0 for a in attempts) + _COPIED_AFTER_US:
            return dated_us
        return StepIndex.decode(source.store.read(key), step).time_us
    except (OSError, DamagedRecord):
        return None


class StalledTrainingRule(Detector):
    """No new tensor or scalar is saved for `threshold` seconds.

    It goes by the times of scalars and the dates of index files. In a copy without dates it uses
    the steps' own times, and may name the next step. The gap before a resume is no stall.
    """

    threshold: float = number(1800, "Seconds of silence that pass.")
    stop_training_on_fire: bool = flag(False, "Whether to add the action StopTraining.")
    training_job_name_prefix: str | None = text(None, "No effect: the job is the one of this run.")

    advice = (
        "See where the job waits, for example with py-spy dump: usually in a data loader or a "
        "collective. If it was only between saves, raise threshold or lower save_interval."
    )

    def set_up(self) -> None:
        self._new: list[tuple[int, str]] = []
        self._positions: dict[tuple[str, str], int] = {}
        # A time, and the step and worker saved then.
        self._last: tuple[int, int, str] | None = None
        self._signs = 0
        self._longest_s = 0.0

    def end_step(self, step: int) -> None:
        self._new += [(step, worker) for worker in self.source.parts(step)]

    def caught_up(self) -> None:
        attempts = self.source.attempts()
        starts = [attempt.start_us for attempt in attempts]
        for sign in sorted(self._signs_of_life(attempts)):
            self._measure(sign[0], starts)
            # Steps and scalars reach the disk apart, so neither times nor steps come in order.
            last = self._last or sign
            self._last = max(last[0], sign[0]), *max(last[1:], sign[1:])
            self._signs += 1
        if not (self.source.ended or self.source.run.ended):
            self._measure(self.source.now_us(), starts)

    def conclude(self) -> Finding:
        if self._signs < 2:
            advice = "Lower save_interval, or call hook.save_scalar at each step."
            return self.lacks("The run has saved fewer than two steps.", advice)
        message = f"The longest silence was {self._longest_s:.1f} s."
        return self.passes(message, longest_seconds=round(self._longest_s, 1))

    def _signs_of_life(self, attempts: list[Attempt]) -> list[tuple[int, int, str]]:
        new, self._new = self._new, []
        signs = [(t, *at) for at in new if (t := appeared_us(self.source, attempts, *at))]
        earliest, latest = self.source.started_us() or 0, self.source.now_us()
        for name, by_worker in self.source.run.scalars.items():
            for worker, series in by_worker.items():
                for rows in series.since(self._positions.setdefault((name, worker), 0)):
                    self._positions[name, worker] += len(rows)
                    # A scalar may carry a timestamp of the user's own.
                    rows = rows[(rows["time_us"] >= earliest) & (rows["time_us"] <= latest)]
                    times, steps = rows["time_us"].tolist(), rows["step"].tolist()
                    signs += [(time, step, worker) for time, step in zip(times, steps, strict=True)]
        return signs

    def _measure(self, time_us: int, starts: list[int]) -> None:
        since_us, step, worker = self._last or (None, None, None)
        # The time between a job's end and its resumption is no stall.
        begun = [t for t in starts if isinstance(t, int) and t <= time_us]
        begun += [since_us] if since_us else []
        silence_s = (time_us - max(begun, default=self.source.started_us() or time_us)) / 1e6
        self._longest_s = max(self._longest_s, silence_s)
        if silence_s > self.threshold:
            after = "since the job began" if step is None else f"after step {step}"
            message = f"Nothing was saved for more than {self.threshold:g} s {after}."
            self.fire(
                step or 0, worker, "the training loop", message, threshold_seconds=self.threshold
            )


class MaxInitializationTime(ProfilerRule):
    """The first step is not done within `threshold` minutes of the job's start.

    Counted from `launch`, or else from the hook's creation.
    """

    threshold: float = number(20, "Minutes that may pass.")

    reads_spans = True
    advice = (
        "Look at what runs before the loop: downloads, building the data set, compiling. Cache "
        "it, or stream the data."
    )

    def set_up(self) -> None:
        self._first_end_us: float | None = None
        self._stepped = False
        self._minutes: float | None = None

    def span(self, event: TraceEvent) -> None:
        if step_mode(event):
            self._stepped = True
            # A later step would not do: profiling may have been switched on in mid-run.
            if step_of(event) == 0:
                self._first_end_us = min(event.end_time, self._first_end_us or event.end_time)

    def caught_up(self) -> None:
        source, end_us = self.source, self._first_end_us
        if (start_us := self._start_us()) is None:
            return
        if end_us is None and (parts := source.parts(0)):
            end_us = appeared_us(source, source.attempts(), 0, min(parts))
        if end_us is not None:
            self._minutes = minutes = (end_us - start_us) / 60e6
        elif (
            self._stepped
            or source.ended
            or source.run.ended
            or source.names()
            or any(a.next_step > 1 for a in source.attempts())
        ):
            return
        else:
            minutes = (source.now_us() - start_us) / 60e6
        if minutes > self.threshold:
            message = f"No step was done within {self.threshold:g} minutes of the job's start."
            self.fire(0, None, "initialisation", message, threshold_minutes=self.threshold)

    def conclude(self) -> Finding:
        if self._minutes is None:
            return self.lacks("The run does not show when its job began and stepped.", TO_PROFILE)
        message = f"The first step was done after {60 * self._minutes:.1f} s."
        return self.passes(message, seconds=round(60 * self._minutes, 1))

    def _start_us(self) -> int | None:
        if (known := self.source.started_us()) or not self.source.profiler_dir.is_dir():
            return known
        # smdebug notes no start, but SageMaker samples the system from there on.
        return min((f.start_us for f in list_system_files(self.source.profiler_dir)), default=None)
