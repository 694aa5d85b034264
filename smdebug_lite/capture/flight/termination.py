"""Leaving a trace of SIGTERM, which tells the ranks that a launcher ended from the one that died.

A handler in Python would not run while the rank waits in a collective, and so would keep it alive.
faulthandler's writes a stack from C, and then lets the signal take its course.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
from pathlib import Path


class TerminationNote:
    """The file at `path` stays empty unless SIGTERM comes. Any other handler is left alone."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: int | None = None
        with contextlib.suppress(OSError):
            if _is_unhandled():
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)

    def let_go(self) -> None:
        """Note nothing more, as in a forked child."""
        file, self._file = self._file, None
        # Unregistering would also take off a handler that the script has set since.
        if file is not None and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
            os.close(file)

    def close(self) -> None:
        """The process ends by itself."""
        self.let_go()
        with contextlib.suppress(OSError):
            os.remove(self._path)


def _is_unhandled() -> bool:
    """Only Linux tells of handlers that were set from C."""
    caught = re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes())
    if caught is None or int(caught[1], 16) >> (signal.SIGTERM - 1) & 1:
        return False
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
