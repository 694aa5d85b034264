"""Runs a framework's profiler over a window of steps, in bounded memory.

Such a profiler keeps every event until it stops, and cannot say how many it has. So a long window
is recorded in parts, each sized by the one before, and their files are joined afterwards.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from smdebug_lite.core.clock import now_us
from smdebug_lite.profiler.conversions import Job, Part
from smdebug_lite.profiler.plugs import Tracer
from smdebug_lite.storage.trace_import import find_raw_traces

MAX_WINDOW_EVENTS = 500_000
_PART_EVENTS = 100_000
_FIRST_PART_STEPS = 4
_PART_GROWTH = 8


class TraceWindow:
    """One window, from its first step until `finish`. For the training thread."""

    def __init__(self, tracer: Tracer, framework: str, keep_operators: bool, step: int) -> None:
        self.keep_operators = keep_operators
        self._tracer, self._framework = tracer, framework
        self._first_step = self._last_step = step
        self._start_us = now_us()
        self._scratch = Path(tempfile.mkdtemp(prefix="smdebug-lite-trace-"))
        self._parts: list[Part] = []
        self._recording = False
        self._events = 0
        self._steps_left = self._part_steps = _FIRST_PART_STEPS

    def record_step(self, step: int, loader_regex: str | None) -> bool:
        """Record the step that now begins. False if the window is full instead."""
        if self._recording and (
            not self._steps_left or loader_regex != self._parts[-1].loader_regex
        ):
            self.rest()
        if self._events >= MAX_WINDOW_EVENTS:
            return False
        if not self._recording:
            part = Part(str(len(self._parts)), time.time_ns() // 1000 - now_us(), loader_regex)
            (self._scratch / part.folder).mkdir()
            self._tracer.start(self._scratch / part.folder)
            self._parts.append(part)
            self._recording, self._steps_left = True, self._part_steps
        self._steps_left -= 1
        self._last_step = step
        return True

    def rest(self) -> None:
        """Stop the framework's profiler. The next step of the window starts it again."""
        if not self._recording:
            return
        self._recording = False
        self._tracer.stop()
        traces = find_raw_traces(self._scratch / self._parts[-1].folder)
        events = sum(path.stat().st_size // kind.bytes_per_event for path, kind in traces)
        self._events += events
        steps = self._part_steps - self._steps_left
        wanted = min(_PART_EVENTS, MAX_WINDOW_EVENTS - self._events)
        self._part_steps = max(1, min(steps * _PART_GROWTH, wanted * steps // max(1, events) + 1))

    def finish(self, convert: Callable[[Job, Path], None]) -> None:
        """Stop, and hand what was recorded to `convert`, even if stopping fails."""
        end_us = now_us()
        try:
            self.rest()
        finally:
            if find_raw_traces(self._scratch):
                steps = self._first_step, self._last_step
                times = self._start_us, end_us
                job = Job(self._framework, self.keep_operators, *steps, *times, self._parts)
                convert(job, self._scratch)
            else:
                shutil.rmtree(self._scratch, ignore_errors=True)
