"""A thread that notices when the job stops moving, and what each thread is doing then."""

from __future__ import annotations

import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from smdebug_lite.core.threads import HiddenThread, running

_POLL_SECONDS = 1.0


class StallWatch:
    """Calls `on_stall(seconds)` once whenever `position()` has stayed the same for `limit()`."""

    def __init__(
        self,
        position: Callable[[], object],
        limit: Callable[[], float],
        on_stall: Callable[[float], None],
    ) -> None:
        self._position, self._limit, self._on_stall = position, limit, on_stall
        self._closing = threading.Event()
        self._thread = HiddenThread("stalls", self._run)

    def close(self) -> None:
        """End the thread."""
        self._closing.set()
        self._thread.join(1)

    def _run(self) -> None:
        last, quiet_seconds, reported = self._position(), 0.0, False
        # Silence is summed from short waits, so a process that was suspended has not stalled.
        while not self._closing.wait(pause := min(_POLL_SECONDS, self._limit() / 4)):
            if (position := self._position()) != last:
                last, quiet_seconds, reported = position, 0.0, False
                continue
            quiet_seconds += pause
            if quiet_seconds >= self._limit() and not reported:
                reported = True
                self._on_stall(quiet_seconds)


def all_stacks() -> str:
    """Every thread's stack, with no values of variables."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    names |= {thread.ident: f"smdebug_lite {thread.name}" for thread in running()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def users_line(frames: list[traceback.FrameSummary]) -> str | None:
    """The innermost place that lies in no installed package, as "train.py:12 in load"."""
    library = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "<frozen")
    for frame in reversed(frames):
        if not frame.filename.startswith(library) and "site-packages" not in frame.filename:
            file_name = frame.filename.replace("\\", "/").rpartition("/")[2]
            return f"{file_name}:{frame.lineno} in {frame.name}"
    return None
