"""Following a profiler's output: each sample of the system and each span, handed out once."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from smdebug_lite.profiler.readers import LocalAlgorithmMetricsReader
from smdebug_lite.profiler.thinning import STEP_PHASE_PREFIX
from smdebug_lite.storage.system_file import SystemEvent, list_system_files, read_system_file
from smdebug_lite.storage.trace_files import warn_of_damage
from smdebug_lite.storage.trace_reader import (
    TIMELINE_TYPE,
    TraceEvent,
    list_trace_files,
    read_trace_file,
    whole_number,
)

# Readings this close belong to one sample. It is half the shortest interval.
_SAME_SAMPLE_S = 0.05
# A growing file is parsed anew each time, which may take this share of a core at most.
_PARSING_SHARE = 0.02
_LOOK_BACK_US = (5e6, 600e6, math.inf)


@dataclass(slots=True)
class Sample:
    """What one node read at one time: by dimension, or else by name, and then by device."""

    node: str
    time_us: int
    readings: dict[str, dict[str, float]] = field(default_factory=dict)

    def of(self, dimension: str) -> dict[str, float]:
        """The readings of one kind, by device."""
        return self.readings.get(dimension, {})

    def overall(self, dimension: str) -> float | None:
        """The job's own total where it was recorded, and else the mean over the devices."""
        values = (self.of(f"Total{dimension}") or self.of(dimension)).values()
        return sum(values) / len(values) if values else None


class _Follower:
    def __init__(self, root: Path) -> None:
        self.damaged: set[Path] = set()
        self._root = root

    def _on_damage(self, path: Path, why: str) -> None:
        self.damaged.add(path)
        warn_of_damage(path, why)


class Samples(_Follower):
    """A node's latest sample is held back, since it may be half written, until the next begins."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._read: dict[Path, tuple[int, int]] = {}  # A file's size, and the readings taken.
        self._open: dict[str, Sample] = {}

    def new(self, last: bool) -> Iterator[Sample]:
        """The samples since the previous call, each node's in order."""
        for file in list_system_files(self._root, self._on_damage):
            size, (known, taken) = file.path.stat().st_size, self._read.get(file.path, (0, 0))
            if size != known:
                events = read_system_file(file.path, self._on_damage)
                self._read[file.path] = size, len(events)
                for event in sorted(events[taken:], key=lambda event: event.timestamp):
                    if finished := self._add(event):
                        yield finished
        while last and self._open:
            yield self._open.pop(next(iter(self._open)))

    def _add(self, event: SystemEvent) -> Sample | None:
        node, finished = str(event.node_id), None
        if not (math.isfinite(event.value) and math.isfinite(event.timestamp)):
            return None
        sample = self._open.get(node)
        if sample is None or abs(event.timestamp - sample.time_us / 1e6) > _SAME_SAMPLE_S:
            finished, sample = sample, Sample(node, round(event.timestamp * 1e6))
            self._open[node] = sample
        if event.type in ("cpu", "gpu"):
            sample.readings.setdefault(event.dimension, {})[event.name] = event.value
        else:
            sample.readings.setdefault(event.name, {})[event.dimension] = event.value
        return finished


class Spans(_Follower):
    """Files are told apart by their inode, because a growing one is renamed when it is finished."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._read: dict[object, tuple[int, int]] = {}
        self._next_look = 0.0

    def new(self, last: bool) -> Iterator[TraceEvent]:
        """The timeline's events since the previous call, each process's in the order written."""
        if not last and time.monotonic() < self._next_look:
            return
        parsing_s = 0.0
        for file in list_trace_files(self._root, self._on_damage):
            if file.file_type != TIMELINE_TYPE:
                continue
            try:
                status = file.path.stat()
                identity = status.st_ino or file.path
                size, taken = self._read.get(identity, (0, 0))
                if status.st_size == size:
                    continue
                began = time.monotonic()
                events, _ = read_trace_file(file, self._on_damage)
                parsing_s = time.monotonic() - began
            except FileNotFoundError:
                break  # It has just been finished, and the next look finds it in its turn.
            self._read[identity] = status.st_size, len(events)
            yield from events[taken:]
        self._next_look = time.monotonic() + parsing_s / _PARSING_SHARE


def step_mode(event: TraceEvent) -> str | None:
    """The name of its mode, if the event is a whole step."""
    phase = event.event_phase
    return phase[len(STEP_PHASE_PREFIX) :] if phase.startswith(STEP_PHASE_PREFIX) else None


def step_of(event: TraceEvent) -> int | None:
    """An event's global step; in smdebug's files, which lack that, its step within its mode."""
    return whole_number(event.event_args.get("global_step", event.event_args.get("step_num")))


def stands_for(event: TraceEvent) -> float:
    """How many steps a step of a thinned timeline stands for: 0 if it was kept as an outlier."""
    steps = event.event_args.get("stands_for", 1)
    return steps if type(steps) in (int, float) and 0 <= steps < 1e12 else 1


def percentiles(times: np.ndarray, values: np.ndarray, ranks: Iterable[float]) -> list[float]:
    """Of readings by the time that each covers, which grows in a long run that was watched."""
    gaps = np.diff(times)
    if len(gaps) < 2 or np.median(gaps[-5:]) < 1.5 * np.median(gaps[:5]):
        return np.percentile(values, list(ranks)).tolist()
    # A pause in the sampling is no long reading.
    spans = np.concatenate([gaps[:2], np.minimum(gaps[1:], 4 * gaps[:-1])])
    order = np.argsort(values)
    covered = np.cumsum(spans[order])
    places = np.searchsorted(covered, np.array(list(ranks)) / 100 * covered[-1])
    return values[order][np.minimum(places, len(values) - 1)].tolist()


def step_before(root: Path, time_us: float) -> int | None:
    """The last step that had ended at this time, if the timeline has one."""
    reader = LocalAlgorithmMetricsReader(root)
    for look_back_us in _LOOK_BACK_US:
        events = reader.get_events(
            max(time_us - look_back_us, 0), time_us, event_type=TIMELINE_TYPE
        )
        if ended := [event for event in events if step_mode(event) and event.end_time <= time_us]:
            return step_of(max(ended, key=lambda event: event.end_time))
    return None
