"""Runs a framework's profiler over a window of steps, and ends a window that grows too large.

Such a profiler keeps every event in memory until it stops, and cannot say how many it has. Nor can
torch's be emptied on the way: started again inside a `record_function` block, such as DDP's, it
writes to freed memory. So a window's size is taken to be the growth of the heap.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from smdebug_lite.core.clock import now_us
from smdebug_lite.profiler.conversions import Job, Part
from smdebug_lite.profiler.heap import heap_meter
from smdebug_lite.profiler.plugs import Tracer
from smdebug_lite.storage.trace_import import find_raw_traces

MAX_WINDOW_BYTES = 64 * 2**20

# A job's first steps allocate its optimizer's state, and its batches come in different sizes. So
# growth is measured from a later step on, and must last for several looks.
_SETTLING_STEPS = 2
_LOOKS = 3
_LOOK_EVERY_US = 50_000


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
        self._part_steps = self._looked_us = self._baseline = self._earlier_bytes = 0
        self._growth: deque[int] = deque(maxlen=_LOOKS)

    def record_step(self, step: int, loader_regex: str | None) -> bool:
        """Record the step that now begins. False if the window is full instead."""
        if self._recording and loader_regex != self._parts[-1].loader_regex:
            self.rest()
        if not self._recording:
            part = Part(str(len(self._parts)), time.time_ns() // 1000 - now_us(), loader_regex)
            (self._scratch / part.folder).mkdir()
            self._tracer.start(self._scratch / part.folder)
            self._parts.append(part)
            self._recording, self._part_steps = True, 0
        elif self._is_full():
            return False
        self._part_steps += 1
        self._last_step = step
        return True

    def rest(self) -> None:
        """Stop the framework's profiler. The next step of the window starts it again."""
        if self._recording:
            self._recording = False
            self._earlier_bytes += max(0, self._growth[-1]) if self._growth else 0
            self._growth.clear()
            self._tracer.stop()

    def finish(self, convert: Callable[[Job, Path], None]) -> None:
        """Stop, and hand what was recorded to `convert`, even if stopping fails."""
        end_us = now_us()
        try:
            self.rest()
        finally:
            if find_raw_traces(self._scratch):
                steps, times = (self._first_step, self._last_step), (self._start_us, end_us)
                job = Job(self._framework, self.keep_operators, *steps, *times, self._parts)
                convert(job, self._scratch)
            else:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _is_full(self) -> bool:
        if self._part_steps == _SETTLING_STEPS:
            self._baseline = heap_meter()()
        elif self._part_steps > _SETTLING_STEPS and now_us() > self._looked_us + _LOOK_EVERY_US:
            self._growth.append(heap_meter()() - self._baseline)
            self._looked_us = now_us()
        lasting = min(self._growth) if len(self._growth) == _LOOKS else 0
        return self._earlier_bytes + lasting > MAX_WINDOW_BYTES
