"""How much memory this process has allocated, for noticing a profiler that keeps on growing."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

# A process that has loaded a framework holds more than this. If glibc reports less, the job has
# been given another allocator.
_PLAUSIBLE_BYTES = 32 * 2**20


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
