"""The one writer thread, and the memory that waits for it.

Jobs run in the order given. A job's failure is counted and the next one runs. Producers wait for
room, since a tensor that the user asked for is worth a wait, but only while the thread makes
progress: after `PATIENCE_SECONDS` without any it counts as stalled, and nothing waits for it again
until it moves. The thread is a daemon, so a hung disk cannot hang the interpreter's exit either.
"""

from __future__ import annotations

import contextlib
import mmap
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.threads import HiddenThread

_ALIGNMENT = 64
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18

DEFAULT_BUFFER_BYTES = 256 << 20
PATIENCE_SECONDS = 30.0
TICK_SECONDS = 1.0

# Roughly what the Python objects of a queued job weigh.
_JOB_BYTES = 512

# Waking the thread costs the training thread a turn of the GIL, so small jobs are left to gather.
_WAKE_BYTES = 1 << 20


def _allocate(nbytes: int) -> np.ndarray:
    if sys.platform != "linux":
        return np.empty(nbytes, np.uint8)
    block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first copy faster. And forked DataLoader workers must not share the
    # block: each page that we wrote to next would be copied, and held twice.
    for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            block.madvise(advice)
    return np.frombuffer(block, np.uint8)


@dataclass(slots=True)
class Lease:
    """Bytes to copy a tensor into. `release` may be called from any thread."""

    memory: np.ndarray
    start: int = 0
    end: int = 0
    released: bool = False
    owner: object = None  # What must live for as long as the memory is in use.

    def release(self) -> None:
        """Give the bytes back."""
        self.released = True
        self.memory = self.memory[:0].copy()


class Ring:
    """Starts again at the front whenever it is empty, so it touches only the pages it needs."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.touched = 0
        self.owner: object = None
        self._memory: np.ndarray | None = None
        self._leases: deque[Lease] = deque()
        self._lock = threading.Lock()

    def use(self, memory: np.ndarray | None, owner: object = None) -> None:
        """Lend from `memory` (pinned, say) from now on, or let go of it. Leases stay valid."""
        self._memory, self.owner = memory, owner
        self.touched = 0 if memory is None else self.capacity

    def take(self, nbytes: int) -> Lease | None:
        """A slice of this size, or None if there is no room now."""
        size = max(1, -(-nbytes // _ALIGNMENT)) * _ALIGNMENT
        with self._lock:
            leases = self._leases
            while leases and leases[0].released:
                leases.popleft()
            start, limit = 0, self.capacity
            if leases:
                oldest, start = leases[0].start, leases[-1].end
                if start <= oldest:
                    limit = oldest
                elif start + size > limit:
                    start, limit = 0, oldest
            if start + size > limit:
                return None
            if self._memory is None:
                self._memory = _allocate(self.capacity)
            self.touched = max(self.touched, start + size)
            memory = self._memory[start : start + nbytes]
            leases.append(Lease(memory, start, start + size, owner=self.owner))
            return leases[-1]


class Background:
    """Runs jobs, and `on_tick` once a second, off the training thread."""

    def __init__(self, faults: Faults, max_bytes: int) -> None:
        self.ring = Ring(max_bytes - max_bytes // 8)
        self.on_tick: Callable[[], None] = lambda: None
        self._faults = faults
        self._max_bytes = max_bytes
        self._jobs: deque[tuple[int, Callable[..., None], tuple[Any, ...]]] = deque()
        # Each counter has one side that writes it, so neither needs a lock.
        self._bytes_in = self._bytes_out = self._bytes_at_wake = 0
        self._progress = 0
        self._stalled_at = -1
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._moved: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiting = False
        self._stopping = False
        # Started now: Python 3.12 refuses to start a thread once it is shutting down.
        self._thread = HiddenThread("writer", self._run)

    @property
    def stalled(self) -> bool:
        """Whether a wait has given up, and the thread has not moved since."""
        return self._stalled_at == self._progress

    def put(self, nbytes: int, job: Callable[..., None], *args: Any) -> None:
        """Queue a job that holds `nbytes` of memory outside the ring. Never waits."""
        nbytes += _JOB_BYTES
        self._bytes_in += nbytes
        self._jobs.append((nbytes, job, args))
        if self._bytes_in - self._bytes_at_wake >= _WAKE_BYTES:
            self.wake()

    def wake(self) -> None:
        """Have the queued jobs run now, and not at the next tick."""
        self._bytes_at_wake = self._bytes_in
        self._wake.put(None)

    def make_room(self) -> bool:
        """Wait until the queue is under its cap. False if the thread is stalled."""
        if self._bytes_in - self._bytes_out + self.ring.touched < self._max_bytes:
            return True
        return self._wait(self._under_cap)

    def reserve(self, nbytes: int) -> Lease | None:
        """Memory for a copy, once there is room. None if the thread is stalled."""
        lease = self.ring.take(nbytes)
        # A busy writer slows the copying down, so it is left asleep until the ring is half full.
        if lease and lease.end > self.ring.capacity // 2:
            self.wake()
        while lease is None:
            if not self._jobs:
                # Waiting would free nothing: the tensor is larger than the ring. It alone may
                # exceed the cap.
                return self.ring.take(nbytes) or Lease(np.empty(nbytes, np.uint8))
            seen = self._progress
            if not self._wait(lambda: self._progress != seen or not self._jobs):  # noqa: B023
                return None
            lease = self.ring.take(nbytes)
        return lease

    def note_progress(self) -> None:
        """For a long job to show that it is not stuck."""
        self._progress += 1
        if self._waiting:
            self._waiting = False
            self._moved.put(None)

    def drain(self) -> bool:
        """Wait until every job is done. False if the thread is stalled."""
        return self._wait(lambda: not self._jobs)

    def close(self) -> bool:
        """Finish the jobs and end the thread. False if it is stalled, and so left behind."""
        drained = self.drain()
        self._stopping = True
        self.wake()
        if drained:
            self._thread.join(PATIENCE_SECONDS)
        self.ring.use(None)
        return drained

    def _under_cap(self) -> bool:
        held = self._bytes_in - self._bytes_out + self.ring.touched
        return held < self._max_bytes or not self._jobs

    def _wait(self, ready: Callable[[], bool]) -> bool:
        if self.stalled or not self._thread.is_alive():
            return ready()
        self.wake()
        seen, quiet_seconds = self._progress, 0.0
        while True:
            self._waiting = True
            if ready():
                return True
            # Silence is summed from short waits, so a process that was suspended is not stalled.
            try:
                self._moved.get(timeout=0.05)
            except queue.Empty:
                quiet_seconds += 0.05
            if self._progress != seen:
                seen, quiet_seconds = self._progress, 0.0
            elif quiet_seconds >= PATIENCE_SECONDS:
                self._stalled_at = seen
                return False

    def _run(self) -> None:
        jobs, next_tick = self._jobs, time.monotonic() + TICK_SECONDS
        while jobs or not self._stopping:
            if jobs:
                # A job stays queued while it runs, so an empty queue means that all is done.
                self._attempt(jobs[0][1], jobs[0][2])
                self._bytes_out += jobs.popleft()[0]
                self.note_progress()
            else:
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=max(0.0, next_tick - time.monotonic()))
            if time.monotonic() >= next_tick:
                self._attempt(self.on_tick, ())
                next_tick = time.monotonic() + TICK_SECONDS

    def _attempt(self, job: Callable[..., None], args: tuple[Any, ...]) -> None:
        try:
            job(*args)
        except Exception as error:
            self._faults.report("failed writes", "A write to the run folder failed", error)
