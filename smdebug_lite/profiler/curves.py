"""Phase times and system load as TensorBoard curves, thinned so that a long run's file stays small.

A curve's first 200 values are points of their own. After that each point is the mean of 2 values,
for 100 points; then of 4, and so on. A million steps make some 1,400 points.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from smdebug_lite.profiler.drawing import system_label
from smdebug_lite.profiler.inbox import USER_PHASE
from smdebug_lite.profiler.thinning import STEP_PHASES
from smdebug_lite.storage.system_file import Metric, Sample
from smdebug_lite.storage.tensorboard import TensorBoardFile
from smdebug_lite.storage.trace_writer import Span

_POINTS_PER_WIDTH = 100
_MAX_USER_CURVES = 50
_STEP_PHASES = frozenset(STEP_PHASES.values())


@dataclass(slots=True)
class _Curve:
    tag: str
    width: int = 1  # How many values make the next point.
    seen: int = 0
    total: float = 0
    count: int = 0
    step: int = 0
    time_us: int = 0


class Curves:
    """The profiler's TensorBoard "run". For one thread at a time."""

    def __init__(self, folder: str) -> None:
        self._file = TensorBoardFile(folder)
        self._curves: dict[str, _Curve] = {}
        self._of_metric: dict[Metric, _Curve | None] = {}
        self._of_phase: defaultdict[str, dict[str, _Curve]] = defaultdict(dict)  # By mode.
        self._user_names: set[str] = set()
        self._phase_us: dict[tuple[int, str], dict[str, int]] = {}
        self._newest_step = 0
        self._previous_step = "", 0, 0

    def add_spans(self, spans: Iterable[Span]) -> None:
        """Add each phase's time to its step. A step is drawn once later steps have begun."""
        last_step, mode, number, times = None, "", 0, {"": 0}
        for phase, name, start_us, end_us, _, step, _ in spans:
            if step is None or (phase == USER_PHASE and not self._draws(name)):
                continue
            if step is not last_step:
                last_step, mode, number = step, step[0]._name_, step[1]
                times = self._phase_us.setdefault((number, mode), {})
                if number > self._newest_step:
                    self._newest_step = number
            if phase in _STEP_PHASES:
                phase, (its_mode, its_number, its_end_us) = "Step", self._previous_step
                if its_number == number - 1 and its_mode == mode:
                    times["BetweenSteps"] = start_us - its_end_us
                self._previous_step = mode, number, end_us
            elif phase == USER_PHASE:
                phase = f"{phase}/{name}"
            times[phase] = times.get(phase, 0) + end_us - start_us
            times[""] = end_us
        self._draw_steps(before=self._newest_step - 1)

    def add_samples(self, samples: Iterable[Sample], step: int) -> None:
        """Add system load, at the step that the job has reached. Single cores are left out."""
        for time_us, readings in samples:
            for metric, value in readings:
                if metric not in self._of_metric:
                    label = system_label(metric)
                    self._of_metric[metric] = self._curve(f"system/{label}") if label else None
                if curve := self._of_metric[metric]:
                    self._add(curve, value, step, time_us)

    def flush(self) -> None:
        """Write the finished points."""
        self._file.flush()

    def close(self) -> None:
        """Finish every point, and write it."""
        self._draw_steps(before=self._newest_step + 1)
        for curve in self._curves.values():
            if curve.count:
                self._draw(curve)
        self._file.close()

    def _draws(self, name: str) -> bool:
        if len(self._user_names) < _MAX_USER_CURVES:
            self._user_names.add(name)
        return name in self._user_names

    def _draw_steps(self, before: int) -> None:
        for number, mode in sorted([key for key in self._phase_us if key[0] < before]):
            times, curves = self._phase_us.pop((number, mode)), self._of_phase[mode]
            time_us = times.pop("")
            for phase, duration_us in times.items():
                if phase not in curves:
                    curves[phase] = self._curve(f"{mode.lower()}_time_ms/{phase}")
                self._add(curves[phase], duration_us / 1000, number, time_us)

    def _curve(self, tag: str) -> _Curve:
        return self._curves.setdefault(tag, _Curve(tag))

    def _add(self, curve: _Curve, value: float, step: int, time_us: int) -> None:
        curve.total += value
        curve.count += 1
        curve.time_us = time_us
        if step > curve.step:
            curve.step = step
        if curve.count >= curve.width:
            self._draw(curve)

    def _draw(self, curve: _Curve) -> None:
        self._file.add_scalar(curve.tag, curve.total / curve.count, curve.step, curve.time_us / 1e6)
        curve.seen += curve.count
        curve.width = 1 << max(0, (curve.seen // _POINTS_PER_WIDTH).bit_length() - 1)
        curve.total = curve.count = 0
