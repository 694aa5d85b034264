"""Telling a process that is writing a checkpoint from one that hangs."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import traceback

_SAVING = re.compile(r"save|checkpoint|ckpt|dump", re.IGNORECASE)
# Between two looks. A log, and our own files, take far less.
_LEAST_BYTES = 1 << 18


class CheckpointWatch:
    """Make it on the training thread, and ask it from any."""

    def __init__(self) -> None:
        self._threads = {threading.get_ident(), threading.main_thread().ident}
        self._written: int | None = None

    def is_saving(self) -> bool:
        """Whether it has written much since the last look, or is in a function that saves."""
        before, self._written = self._written, _bytes_written()
        wrote = before is not None and self._written - before >= _LEAST_BYTES
        frames = (frame for key, frame in sys._current_frames().items() if key in self._threads)
        return wrote or any(_saves(traceback.extract_stack(frame)) for frame in frames)


def _saves(stack: traceback.StackSummary) -> bool:
    """Waiting for another rank is not saving, and nor is activation checkpointing."""
    places = [(frame.filename.replace("\\", "/"), frame.name) for frame in stack]
    waits = any(file.endswith("distributed/distributed_c10d.py") for file, _ in places)
    names = (name for file, name in places if not file.endswith("torch/utils/checkpoint.py"))
    return not waits and any(map(_SAVING.search, names))


def _bytes_written() -> int:
    import psutil

    with contextlib.suppress(psutil.Error, AttributeError, OSError):  # macOS does not count.
        counters = psutil.Process().io_counters()
        return getattr(counters, "write_chars", counters.write_bytes)
    return 0
