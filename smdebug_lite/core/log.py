"""The package's messages: one line each, on standard error, through the logger `smdebug_lite`."""

import logging
import os
import sys

from smdebug_lite.core import environment, threads

_LEVELS = {
    "debug": logging.DEBUG,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


class _Handler(logging.Handler):
    """Looks its destination up for each message, since notebooks and test runners swap stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        line = f"[smdebug_lite] {label}{self.format(record)}\n"
        try:
            if path := os.environ.get(environment.LOG_PATH):
                with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(line)
            else:
                sys.stderr.write(line)
        except (OSError, ValueError, AttributeError):
            pass  # A closed or missing stream is no reason to stop a job.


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
