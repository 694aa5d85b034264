"""One reused block of memory, lent out in slices that come back in about the same order."""

from __future__ import annotations

import contextlib
import mmap
import sys
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

_ALIGNMENT = 64
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18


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
