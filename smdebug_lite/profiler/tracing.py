"""Running a framework's profiler over a window of steps: what an adapter supplies, and the limits.

Every method is called on the training thread, between steps. One may raise: the range that it
served is then given up, with a warning, and training goes on.

Such a profiler keeps every event in memory until it stops, and cannot say how many it has. Nor can
torch's be emptied on the way: started again inside a `record_function` block, such as DDP's, it
writes to freed memory. So a window's size is taken to be the growth of the heap.
"""

from __future__ import annotations

import ctypes
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Protocol

from smdebug_lite.core.clock import now_us
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.profiler.conversions import Job, Part
from smdebug_lite.storage.trace_import import find_raw_traces
from smdebug_lite.storage.trace_writer import Span

# A process that has loaded a framework holds more than this. If glibc reports less, the job has
# been given another allocator.
_PLAUSIBLE_BYTES = 32 * 2**20

MAX_WINDOW_BYTES = 64 * 2**20

# A job's first steps allocate its optimizer's state, and its batches come in different sizes. So
# growth is measured from a later step on, and must last for several looks.
_SETTLING_STEPS = 2
_LOOKS = 3
_LOOK_EVERY_US = 50_000


class ProfilerBusy(SMDebugRuntimeError):
    """The script runs a profiler of its own, which has the right of way."""


class Tracer(Protocol):
    """A framework's own profiler."""

    # Whether its traces hold the waits for tf.data, which nothing else can see.
    sees_loader: bool

    def start(self, folder: Path) -> None:
        """Start to record. The trace goes under `folder`, in a format of `trace_import`."""

    def stop(self) -> None:
        """Stop, and leave the trace. Raises ProfilerBusy if it had to give way meanwhile."""

    def abandon(self) -> None:
        """In a forked child: collect nothing more, and write nothing."""


class LoaderTap(Protocol):
    """Times a framework's data loaders."""

    def start(self) -> None:
        """Start to collect spans."""

    def take(self) -> list[Span]:
        """The spans since the last call. Those of the waits belong to the step that now begins."""

    def stop(self) -> None:
        """Stop, and leave nothing behind."""


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena a b c mapped d e in_use f g".split()  # noqa: SIM905
    )


@cache
def heap_meter() -> Callable[[], int]:
    """A function that gives the bytes in use, from glibc if it can tell.

    Resident memory is the second choice: it stands still while freed memory is used again.
    """
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (OSError, AttributeError, TypeError):
        pass
    else:
        mallinfo.restype = _MallInfo

        def in_use() -> int:
            info = mallinfo()
            return int(info.in_use + info.mapped)

        if in_use() > _PLAUSIBLE_BYTES:
            return in_use

    import psutil

    process = psutil.Process()
    return lambda: process.memory_info().rss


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
