"""Our threads in the job's process, which `threading` does not list.

A script may join every thread that it finds, or wait until it is alone, and ours end only after the
script does. They never hold up the interpreter's exit.
"""

from __future__ import annotations

import _thread
import os
import threading
from collections.abc import Callable
from typing import Any

_running: set[HiddenThread] = set()


class HiddenThread:
    """Runs `target(*args)`, from now on. Raises RuntimeError if there is no thread to spare."""

    def __init__(self, name: str, target: Callable[..., object], *args: Any) -> None:
        self.name = name
        self._ended = threading.Event()
        _running.add(self)
        try:
            self.ident = _thread.start_new_thread(self._run, (target, args))
        except RuntimeError:
            _running.discard(self)
            raise

    def is_alive(self) -> bool:
        """False once the target has returned, and in a forked child."""
        return self in _running

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread's end."""
        if self.is_alive():
            self._ended.wait(timeout)

    def _run(self, target: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.ident = _thread.get_ident()
        try:
            target(*args)
        finally:
            stay_hidden()
            _running.discard(self)
            self._ended.set()


def running() -> list[HiddenThread]:
    """Those that are alive."""
    return list(_running)


def stay_hidden() -> None:
    """Call after whatever asks for `current_thread()`, as logging does: that lists the thread."""
    ident = _thread.get_ident()
    if any(vars(thread).get("ident") == ident for thread in running()):
        vars(threading)["_active"].pop(ident, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
