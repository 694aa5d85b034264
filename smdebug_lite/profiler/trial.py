"""What `create_trial(path, profiler=True)` returns."""

from __future__ import annotations

import math
import os
import time

from smdebug_lite.exceptions import NoMoreProfilerData
from smdebug_lite.profiler.readers import LocalAlgorithmMetricsReader, LocalSystemMetricsReader
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.places import open_store
from smdebug_lite.storage.store import location
from smdebug_lite.storage.system_file import SystemEvent
from smdebug_lite.storage.trace_reader import TraceEvent

_POLL_S = 0.5


class ProfilerTrial:
    """A finished or running job's profiler output. Times are microseconds since the Unix epoch."""

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        self.path = os.fspath(path)
        self._store = open_store(location("path", path))
        self._system = LocalSystemMetricsReader(path)
        self._framework = LocalAlgorithmMetricsReader(path)
        self.name = name or os.path.basename(self._store.root)

    def __repr__(self) -> str:
        return f"ProfilerTrial({self.path!r})"

    @property
    def first_timestamp(self) -> int:
        """When the first system file starts; 0 while there is none."""
        self._system.refresh_event_file_list()
        return self._system.get_timestamp_of_first_available_file()

    def get_latest_timestamp(self) -> int:
        """When the last system file starts; 0 while there is none."""
        self._system.refresh_event_file_list()
        return self._system.get_timestamp_of_latest_available_file()

    def get_system_metrics(self, start_time: float, end_time: float) -> list[SystemEvent]:
        """The system readings in this range, ends included."""
        return self._system.get_events(start_time, end_time)

    def get_framework_metrics(self, start_time: float, end_time: float) -> list[TraceEvent]:
        """The trace events that overlap this range, ends included."""
        return self._framework.get_events(start_time, end_time)

    def job_finished(self) -> bool:
        """Whether the job has ended or was killed, so that no more will be written."""
        root = self._system.root
        self._system.refresh_event_file_list()
        # In S3, a job's last files may come after its death.
        attempts = () if self._store.remote else read_attempts(self._store)
        latest = {attempt.worker: attempt for attempt in attempts}
        gone = bool(latest) and all(attempt.is_running() is False for attempt in latest.values())
        return gone or trace_layout.has_ended(root)

    def wait_for_data(self, end_time: float, start_time: float) -> None:
        """Wait until the job has written something after `end_time`, or has ended.

        Raises NoMoreProfilerData if it has ended with nothing from `start_time` on.
        """
        while not self.job_finished():
            if self._system.get_events(end_time, math.inf):
                return
            time.sleep(_POLL_S)
        readers = self._system, self._framework
        later = max(start_time, self.get_latest_timestamp())
        if later == start_time and not any(r.get_events(later, math.inf) for r in readers):
            raise NoMoreProfilerData(start_time)
