"""Putting SIGTERM's default action off for a moment, in which what was recorded is written.

A handler in Python will not do. It does not run while the main thread waits in a collective, only
that thread can set one, and a script that finds it in `signal.getsignal` would call it or spare its
own. So this works below the `signal` module, and only while SIGTERM has its default action: any
handler that the script sets simply replaces ours.

The handler is a function of libc's that sets a flag. A thread looks at the flag, has the hooks
write, restores the default action and sends the signal again. That thread needs the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from smdebug_lite.core import environment
from smdebug_lite.core.threads import HiddenThread

GRACE_SECONDS = 5

_POLL_SECONDS = 0.1
_TERM, _DEFAULT = int(signal.SIGTERM), 0
# There, a struct sigaction begins with its handler, and is shorter than this.
_MACHINES, _Action = ("x86_64", "aarch64"), ctypes.c_size_t * 64

_salvages: list[Callable[[], None]] = []
_watching: HiddenThread | None = None
_changing, _wake = threading.RLock(), threading.Event()
_forking = threading.local()


@cache
def _libc() -> Any:
    if sys.platform == "linux" and platform.machine() in _MACHINES:
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.PyDLL(None)  # Its calls keep the GIL. None of them waits.
            if libc.gnu_get_libc_version and libc.pthread_setconcurrency:
                return libc
    return None


def is_supported() -> bool:
    """A container's first process is left alone: for it, the default action is to go on."""
    return _libc() is not None and os.getpid() != 1


def hold(salvage: Callable[[], None]) -> None:
    """Have `salvage` called, on a thread of its own, before SIGTERM ends the process."""
    if is_supported() and environment.sigterm_enabled():
        with _changing, contextlib.suppress(RuntimeError):  # There is no thread to spare.
            _start_watching()
            _salvages.append(salvage)
            _adjust()


def release(salvage: Callable[[], None]) -> None:
    """Undo `hold`. With the last one, SIGTERM is as it was."""
    if salvage in _salvages:
        with _changing:
            _salvages.remove(salvage)
            _adjust()
            ending = None if _salvages or _may_come() else _watching
        if ending:
            _wake.set()
            ending.join(1)
        stand_still()


def stand_still() -> None:
    """If SIGTERM has come, never return: by its default action the job would be gone by now."""
    if _watching and _libc().pthread_getconcurrency() == _TERM:
        threading.Event().wait()


def _ours() -> int:
    # The setter of this hint only stores its argument, which nothing in glibc uses. That makes it a
    # handler that notes a signal, on any thread.
    return ctypes.cast(_libc().pthread_setconcurrency, ctypes.c_void_p).value or 0


def _has_come() -> bool:
    return _libc().pthread_getconcurrency() == _TERM


def _swap(action: Any) -> Any:
    """Set a struct sigaction, unless it is None, and give the one before."""
    before = _Action()
    _libc().sigaction(_TERM, action, before)
    return before


def _adjust() -> None:
    """Put our handler in the default action's place while a hook is open, and else the reverse."""
    old, new = (_DEFAULT, _ours()) if _salvages else (_ours(), _DEFAULT)
    if _swap(None)[0] == old:
        if (before := _swap(_Action(new)))[0] != old:  # The script was quicker.
            _swap(before)
        elif _salvages:
            _libc().siginterrupt(_TERM, 0)


def _may_come() -> bool:
    """Whether our handler is set, or one from C that may pass the signal on to it."""
    return _swap(None)[0] != _DEFAULT and signal.getsignal(_TERM) is signal.SIG_DFL


def _start_watching() -> None:
    global _watching
    if not _watching:
        _watching = HiddenThread("sigterm", _watch)


def _watch() -> None:
    global _watching
    while not _has_come():
        _wake.wait(_POLL_SECONDS)
        _wake.clear()
        with _changing:
            _adjust()  # The script may have put the default action back.
            if not (_salvages or _may_come() or _has_come()):
                _watching = None
                return
    try:
        HiddenThread("grace", _die, GRACE_SECONDS)
        sys.setswitchinterval(1e-4)  # Else each of the writer's calls waits 5 ms for the GIL.
        for thread in [HiddenThread("salvage", salvage) for salvage in _salvages]:
            thread.join()
    finally:
        _die()


def _die(after_seconds: float = 0) -> None:
    time.sleep(after_seconds)
    _swap(_Action(_DEFAULT))
    os.kill(os.getpid(), _TERM)


def _before_fork() -> None:
    # A SIGTERM for the child waits until that has its default action back.
    _forking.unblock = _watching and _TERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [_TERM])


def _after_fork() -> None:
    if getattr(_forking, "unblock", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_TERM])


def _in_child() -> None:
    global _watching, _changing, _wake
    was_watching, _watching = _watching, None
    _changing, _wake = threading.RLock(), threading.Event()
    _salvages.clear()
    try:
        if was_watching:
            _libc().pthread_setconcurrency(0)
            _adjust()
            if _may_come():
                _start_watching()
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
