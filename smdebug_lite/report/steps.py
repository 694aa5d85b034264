"""Each worker's steps, and the one axis that global steps and times are placed on."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from smdebug_lite.core.phases import PHASE_OF_SPAN
from smdebug_lite.report.timeline import Process
from smdebug_lite.trials.vitals import Vitals

# The parts of a step, in the order in which they are stacked, and what they are called.
PHASES = {
    "data": "waiting for data",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "inference": "calls without gradients",
    "other": "other",
    "recorder": "recording",
    "communication": "waiting for other workers",
}


@dataclass
class Steps:
    """One worker's training steps, with columns that are named as in the vitals."""

    steps: np.ndarray
    global_steps: np.ndarray
    times: np.ndarray  # When each began, in Unix seconds.
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, column: str) -> np.ndarray:
        """NaN where it was not measured."""
        known = self.columns.get(column)
        return np.full(len(self), np.nan, np.float32) if known is None else known

    def phase_seconds(self) -> dict[str, float]:
        """The time in each phase, over all steps."""
        return {name: float(np.nansum(self[f"{name}_seconds"], dtype=float)) for name in PHASES}

    @classmethod
    def of_vitals(cls, vitals: Vitals) -> Steps:
        """Of a watched worker."""
        kept = latest(vitals.steps)
        columns = {column: vitals[column][kept] for column in vitals.columns}
        return cls(vitals.steps[kept], vitals.global_steps[kept], vitals.timestamps[kept], columns)

    @classmethod
    def of_timeline(cls, process: Process) -> Steps:
        """Of a profiled process. A step lasts from the end of the one before, as in the vitals."""
        starts, ends, steps, _ = process.steps().T
        ends = np.maximum.accumulate(ends)
        seconds = ends - np.concatenate([starts[:1], ends[:-1]])
        # The time in which profiling was off belongs to no step.
        seconds = np.where(np.diff(steps, prepend=steps[:1] - 1) == 1, seconds, ends - starts)
        columns = {"step_seconds": seconds, "other_seconds": seconds}
        for phase in dict.fromkeys(PHASE_OF_SPAN.values()):
            begun, took = process.phase(phase).T
            owners = np.searchsorted(ends, begun, "right")
            own = np.minimum(np.bincount(owners, took, len(ends) + 1)[:-1], seconds)
            columns[f"{phase}_seconds"] = own
            columns["other_seconds"] = np.maximum(columns["other_seconds"] - own, 0)
        kept = np.flatnonzero(np.isin(starts, process.steps(process.training_mode)[:, 0]))
        kept = kept[latest(steps[kept])]
        whole = steps[kept].astype(np.int64)
        return cls(whole, whole, starts[kept], {k: v[kept] for k, v in columns.items()})


def latest(steps: np.ndarray) -> np.ndarray | slice:
    """Which steps stand: where a resumed job did some again, the later ones."""
    if (np.diff(steps) > 0).all():
        return slice(None)
    least_after = np.minimum.accumulate(steps[::-1])[::-1]
    return np.append(steps[:-1] < least_after[1:], True)


class Axis:
    """Training steps in a watched run, and else global steps. With neither, seconds."""

    def __init__(self, first: Steps | None, watched: bool, start_s: float) -> None:
        self._first = first if first is not None and len(first) else None
        self._watched, self._start_s = watched, start_s
        self.name = "training step" if watched else "step"

    def of_global(self, steps: np.ndarray) -> np.ndarray:
        """Global steps on the axis. An evaluation lies on the training step before it."""
        if not self._watched or self._first is None:
            return steps
        before = np.searchsorted(self._first.global_steps, steps, "right") - 1
        return self._first.steps[np.maximum(before, 0)]

    def of_times(self, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Readings at Unix times on the axis, without those from outside the training loop."""
        if (first := self._first) is None:
            return times - self._start_s, values
        end = first.times[-1] + np.nan_to_num(first["step_seconds"][-1])
        # A reading covers the time before it, so the first one after the loop still counts.
        kept = slice(np.searchsorted(times, first.times[0]), np.searchsorted(times, end) + 1)
        steps, values = np.interp(times[kept], first.times, first.steps), values[kept]
        return np.concatenate([first.steps[: len(steps[:1])], steps]), np.append(values[:1], values)
