"""What the page needs of the profiler's output, gathered in the same pass that feeds the rules."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_lite.core.phases import PHASE_OF_SPAN
from smdebug_lite.detectors.detector import Detector
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.detectors.profiles import Sample, stands_for, step_mode, step_of
from smdebug_lite.report.operators import Operators, is_operator
from smdebug_lite.storage.trace_reader import TraceEvent, whole_number

OVERALL = ""


def flat_rows() -> defaultdict[Any, array[float]]:
    """Rows of numbers by a key, each key's laid end to end."""
    return defaultdict(lambda: array("d"))


@dataclass
class Process:
    """One process's spans as flat rows: steps by mode, and phases by their name in the vitals."""

    step_rows: defaultdict[str, array[float]] = field(default_factory=flat_rows)
    phase_rows: defaultdict[str, array[float]] = field(default_factory=flat_rows)
    counts: Counter[str] = field(default_factory=Counter)

    def steps(self, mode: str | None = None) -> np.ndarray:
        """A mode's steps, or all, in order: start and end in seconds, number, and `stands_for`."""
        modes = self.step_rows if mode is None else [mode]
        rows = np.concatenate([np.empty(0), *(self.step_rows.get(m, ()) for m in modes)])
        rows = rows.reshape(-1, 4) / (1e6, 1e6, 1, 1)
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def phase(self, name: str) -> np.ndarray:
        """A phase's spans: start and duration, in seconds."""
        return np.array(self.phase_rows.get(name, ()), float).reshape(-1, 2) / 1e6

    @property
    def training_mode(self) -> str | None:
        """The mode of its training steps; of a job that only evaluates, that one."""
        known = [mode for mode in ("TRAIN", "GLOBAL") if mode in self.step_rows]
        return next(iter(known or self.step_rows), None)


class Timeline(Detector):
    """Not a rule: it keeps the spans and samples that the engine shows it."""

    reads_spans = reads_samples = True

    def set_up(self) -> None:
        self.processes: defaultdict[str, Process] = defaultdict(Process)
        # By phase and name: how many spans, their microseconds, and the longest.
        self.totals: dict[tuple[str, str], list[float]] = {}
        self.loader_workers: int | None = None
        self.operators = Operators()
        self._readings: defaultdict[str, defaultdict[tuple[str, str], array[float]]]
        self._readings = defaultdict(flat_rows)

    def span(self, event: TraceEvent) -> None:
        phase, duration = event.event_phase, event.duration
        if phase in PHASE_OF_SPAN:
            self.processes[event.node_id].phase_rows[PHASE_OF_SPAN[phase]].extend(
                (event.start_time, duration)
            )
        elif mode := step_mode(event):
            return self._step(event, mode)
        elif is_operator(phase):
            return self.operators.add(event)
        key = phase, event.event_name
        total = self.totals.get(key) or self.totals.setdefault(key, [0, 0, 0])
        total[0] += 1
        total[1] += duration
        if duration > total[2]:
            total[2] = duration
        if phase[:4] == "Data" and "num_workers" in event.event_args:
            workers = whole_number(event.event_args["num_workers"]) or 0
            self.loader_workers = max(workers, self.loader_workers or 0)

    def sample(self, sample: Sample) -> None:
        own, time_s = self._readings[sample.node], sample.time_us / 1e6
        for metric in {name.removeprefix("Total") for name in sample.readings}:
            own[metric, OVERALL].extend((time_s, sample.overall(metric) or 0.0))
            for device, value in sample.of(metric).items() if metric.startswith("GPU") else ():
                own[metric, device].extend((time_s, value))

    def conclude(self) -> Finding:
        return self.passes("")

    def nodes(self) -> list[str]:
        """The nodes that have samples."""
        return sorted(self._readings, key=naturally)

    def metrics(self, node: str) -> list[str]:
        """What a node has readings of."""
        return sorted({metric for metric, _ in self._readings[node]})

    def devices(self, node: str, metric: str) -> list[str]:
        """A node's GPUs that have this reading."""
        own = (device for name, device in self._readings[node] if name == metric and device)
        return sorted(own, key=naturally)

    def readings(self, node: str, metric: str, device: str = OVERALL) -> np.ndarray:
        """Two rows: the times in Unix seconds, and the values."""
        rows = np.array(self._readings[node].get((metric, device), ()), float).reshape(-1, 2)
        return rows[np.argsort(rows[:, 0], kind="stable")].T

    def stepping(self) -> dict[str, Process]:
        """The processes that made steps."""
        names = sorted(self.processes, key=naturally)
        return {name: self.processes[name] for name in names if self.processes[name].step_rows}

    def _step(self, event: TraceEvent, mode: str) -> None:
        process, step = self.processes[event.node_id], step_of(event) or 0
        if "global_step" not in event.event_args:  # smdebug counts within the mode alone.
            step += process.counts.total() - process.counts[mode]
            process.counts[mode] += 1
        process.step_rows[mode].extend((event.start_time, event.end_time, step, stands_for(event)))


def naturally(name: str) -> tuple[int, str]:
    """A key that puts worker_2 before worker_10."""
    return len(name), name
