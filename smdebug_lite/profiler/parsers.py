"""Events from single files, for scripts that choose the files themselves."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from typing import Any

from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugValueError
from smdebug_lite.profiler.readers import system_events_within
from smdebug_lite.profiler.utils import TimeUnits, to_microseconds
from smdebug_lite.storage.system_file import SystemEvent, read_system_file
from smdebug_lite.storage.trace_files import warn_of_damage
from smdebug_lite.storage.trace_reader import (
    ProcessInfo,
    TraceEvent,
    describe_trace_file,
    read_trace_file,
)


def _existing(path: str | os.PathLike[str]) -> Path:
    if not os.path.isfile(path):
        raise SMDebugFileNotFoundError(
            f"There is no file {os.fspath(path)}. For a whole folder, use "
            "LocalAlgorithmMetricsReader or LocalSystemMetricsReader."
        )
    return Path(path).resolve()


def _check(path: Path, read: list[Any], damage: dict[Path, str]) -> None:
    """A file that was asked for by name must give something."""
    if damage and not read:
        raise SMDebugValueError(f"{path} is damaged: {damage[path]}. Choose another file.")
    if damage:
        warn_of_damage(path, damage[path])


class _TraceEvents:
    def __init__(self) -> None:
        self._events: list[TraceEvent] = []
        self._processes: dict[int | str, ProcessInfo] = {}

    def read_events_from_file(self, tracefile: str | os.PathLike[str]) -> None:
        """Add a file's events to those already read."""
        file = describe_trace_file(_existing(tracefile))
        damage: dict[Path, str] = {}
        events, processes = read_trace_file(file, damage.__setitem__)
        _check(file.path, events, damage)
        self._events += events
        self._processes.update(processes)

    def get_all_events(self) -> list[TraceEvent]:
        """The events in the order read."""
        return list(self._events)

    def get_events_start_time_sorted(self) -> list[TraceEvent]:
        """The events by their start."""
        return sorted(self._events, key=lambda event: event.start_time)

    def get_events_end_time_sorted(self) -> list[TraceEvent]:
        """The events by their end."""
        return sorted(self._events, key=lambda event: event.end_time)

    def get_events_within_time_range(
        self, start_time: float, end_time: float, unit: TimeUnits = TimeUnits.MICROSECONDS
    ) -> list[TraceEvent]:
        """The events that overlap this range, ends included."""
        start_us, end_us = to_microseconds(start_time, unit), to_microseconds(end_time, unit)
        return [e for e in self._events if e.start_time <= end_us and e.end_time >= start_us]

    def get_events_within_range(self, start_time: datetime, end_time: datetime) -> list[TraceEvent]:
        """The same, between two datetimes."""
        return self.get_events_within_time_range(
            start_time.timestamp(), end_time.timestamp(), TimeUnits.SECONDS
        )

    def get_processes(self) -> dict[int | str, ProcessInfo]:
        """The groups of tracks, by their `pid` in the file."""
        return dict(self._processes)

    def get_process_info(self, process_id: int | str) -> ProcessInfo:
        """One group of tracks."""
        if process_id not in self._processes:
            raise SMDebugValueError(
                f"No process {process_id!r} in the trace. It has {list(self._processes)}."
            )
        return self._processes[process_id]


class SMProfilerEvents(_TraceEvents):
    """The events of `*pythontimeline.json` files."""


class TensorboardProfilerEvents(_TraceEvents):
    """The events of `*trace.json.gz` files, which detailed profiling leaves."""


class ProfilerSystemEvents:
    """The readings in files of system samples."""

    def __init__(self) -> None:
        self._events: list[SystemEvent] = []

    def read_events_from_file(self, eventfile: str | os.PathLike[str]) -> None:
        """Add a file's readings to those already read."""
        path = _existing(eventfile)
        damage: dict[Path, str] = {}
        events = read_system_file(path, damage.__setitem__)
        _check(path, events, damage)
        self._events += events

    def get_all_events(self) -> list[SystemEvent]:
        """The readings in the order read."""
        return list(self._events)

    def get_events_within_time_range(
        self,
        start_time: float,
        end_time: float,
        unit: TimeUnits = TimeUnits.MICROSECONDS,
        event_type: str | None = None,
    ) -> list[SystemEvent]:
        """The readings in this range, ends included; of one `type`, or of all."""
        start_us, end_us = to_microseconds(start_time, unit), to_microseconds(end_time, unit)
        return system_events_within(self._events, start_us, end_us, event_type)
