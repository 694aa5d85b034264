"""The package's messages: one line each, on standard error, through the logger `smdebug_lite`.

Standard error is the job's. If it is full, closed or no longer read, our line is dropped: it must
not stay in the stream's buffer, where it would turn the exit status into 120, nor raise SIGPIPE.
"""

import contextlib
import io
import logging
import os
import select
import signal
import sys
from collections.abc import Iterator
from typing import Any

from smdebug_lite.core import environment, threads

_READER_SECONDS = 1.0
_LEVELS = {
    "debug": logging.DEBUG,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


class _Handler(logging.Handler):
    """Looks its destination up for each message, since notebooks and test runners swap stderr."""

    _patience = _READER_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception), _without_sigpipe():
            label = "warning: " if record.levelno >= logging.WARNING else ""
            line = f"[smdebug_lite] {label}{self.format(record)}\n"
            if path := os.environ.get(environment.LOG_PATH):
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(line)
            elif is_plain_file(sys.stderr):
                self._write_past_buffer(sys.stderr, line)
            else:
                _write_through_wrapper(sys.stderr, line)

    def _write_past_buffer(self, stream: Any, line: str) -> None:
        rest = line.encode(stream.encoding, "backslashreplace")
        while rest:
            if not select.select([], [stream], [], self._patience)[1]:
                self._patience = 0  # Until the pipe's reader is back.
                return
            self._patience = _READER_SECONDS
            stream.flush()  # What the job has written comes first.
            rest = rest[os.write(stream.fileno(), rest[: select.PIPE_BUF]) :]


def is_plain_file(stream: Any) -> bool:
    """Whether writing to a text stream's descriptor is the same as writing to the stream."""
    if os.name != "posix" or type(stream) is not io.TextIOWrapper or "write" in vars(stream):
        return False
    return type(getattr(stream.buffer, "raw", stream.buffer)) is io.FileIO


def _write_through_wrapper(stream: Any, line: str) -> None:
    """A notebook's stream, or a script's own, which mostly passes the line on to the real one."""
    try:
        stream.write(line)
    except OSError:
        # Only a flush empties a buffer, so for one flush the broken descriptor leads nowhere.
        real: Any = sys.__stderr__
        with open(os.devnull, "wb") as null, open(os.dup(real.fileno()), "wb") as broken:
            os.dup2(null.fileno(), real.fileno())
            try:
                real.flush()
            finally:
                os.dup2(broken.fileno(), real.fileno())


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """A script may have given SIGPIPE its default action, which is to end the process."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    finally:
        if signal.SIGPIPE not in before:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait([signal.SIGPIPE])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])


def _keep_thread_hidden(record: logging.LogRecord) -> bool:
    threads.stay_hidden()
    return True


logger = logging.getLogger("smdebug_lite")
logger.addFilter(_keep_thread_hidden)
logger.addHandler(_Handler())
logger.setLevel(
    _LEVELS.get(os.environ.get(environment.LOG_LEVEL, "").strip().lower(), logging.INFO)
)
logger.propagate = False
