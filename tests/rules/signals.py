"""Signals for the processes that a test starts."""

import signal
from contextlib import contextmanager


@contextmanager
def interruptible():
    """Processes started here heed SIGINT, even if the tests run in the background and ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
