"""Putting SIGTERM's default action off for a moment, in which what was recorded is written.

A handler in Python will not do. It does not run while the main thread waits in a collective, only
that thread can set one, and a script that finds it in `signal.getsignal` would call it or spare its
own. So this works below the `signal` module, and only while SIGTERM has its default action: any
handler that the script sets simply replaces ours.

- The handler is made of C functions. One sets a flag, which a thread of ours looks at. That thread
  has the hooks write, restores the default action and sends the signal again.
- That thread needs the GIL, which C code may never give up. So the handler also wakes a backstop
  that needs none, and which ends the process in the same way after `GRACE_SECONDS`.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import platform
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from functools import cache
from typing import Any

GRACE_SECONDS = 5

_POLL_SECONDS = 0.1
_TERM = int(signal.SIGTERM)
# Each is more than glibc needs, for a struct sigaction, a sem_t, a ucontext_t and a short call.
_ACTION_BYTES, _SEMAPHORE_BYTES, _CONTEXT_BYTES, _STACK_BYTES = 256, 64, 8 << 10, 64 << 10

_salvages: list[Callable[[], None]] = []
_trap: _Trap | None = None
_forking = threading.local()


@cache
def _libc() -> Any:
    """None where the layouts that are relied on here have not been tried."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or sys.maxsize < 1 << 32:
        return None
    with contextlib.suppress(OSError, ValueError, AttributeError):
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL. None of them waits.
        libc.calloc.restype = c_void_p
        if libc.gnu_get_libc_version and libc.pthread_setconcurrency:
            return libc
    return None


def is_supported() -> bool:
    """A container's first process is left alone: for it, the default action is to go on."""
    return _libc() is not None and os.getpid() != 1


def hold(salvage: Callable[[], None]) -> None:
    """Have `salvage` called, on a thread of its own, before SIGTERM ends the process."""
    global _trap
    _salvages.append(salvage)
    if _trap is None and is_supported():
        with contextlib.suppress(OSError, RuntimeError):  # It has no descriptor or thread to spare.
            _trap = _Trap()
            _trap.set()


def release(salvage: Callable[[], None]) -> None:
    """Undo `hold`. With the last one, SIGTERM is as it was."""
    with contextlib.suppress(ValueError):
        _salvages.remove(salvage)
    if _trap and not _salvages and not _trap.is_shared():
        remove()


def remove() -> None:
    """Leave SIGTERM as it was. If it has come meanwhile, the process ends here."""
    global _trap
    stand_still()
    if trap := _trap:
        trap.remove()
        _trap = None
        if _has_come():
            _die()


def stand_still() -> None:
    """If SIGTERM has come, never return: by its default action the job would be gone by now."""
    if _trap and _has_come():
        threading.Event().wait()


def _has_come() -> bool:
    # The setter of this hint only stores its argument, which nothing in glibc uses. That makes it a
    # handler that notes a signal, on any thread.
    return _libc().pthread_getconcurrency() == _TERM


def _swap(action: Any) -> Any:
    """Set a struct sigaction, unless it is None, and give the one before."""
    before = (c_size_t * (_ACTION_BYTES // 8))()
    _libc().sigaction(_TERM, action, before)
    return before


def _action(handler: int) -> Any:
    return (c_size_t * (_ACTION_BYTES // 8))(handler)


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _die() -> None:
    _swap(_action(0))
    os.kill(os.getpid(), _TERM)


class _Backstop:
    """A thread outside Python. Once written to, it waits and then ends the process by SIGTERM.

    Its program is a list of libc calls: a context each, linked so that one's return starts the
    next. Its memory is never freed, since the thread outlives the interpreter.
    """

    def __init__(self) -> None:
        libc = _libc()
        heard, self.descriptor = os.pipe()
        os.set_blocking(self.descriptor, False)
        self._woken, self._gate, byte = (self._allocate(_SEMAPHORE_BYTES) for _ in range(3))
        libc.sem_init(self._woken, 0, 0)
        libc.sem_init(self._gate, 0, 0)
        program = [
            (libc.read, heard, byte.value, 1),
            (libc.sem_post, self._woken.value),
            (libc.sleep, GRACE_SECONDS),
            (libc.sem_wait, self._gate.value),
            (libc.signal, _TERM, 0),
            (libc.kill, os.getpid(), _TERM),
            (libc.sem_wait, self._gate.value),  # For ever: the end of the list would be an exit(0).
        ]
        # The contexts keep this mask, so no signal cuts a call short.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            first = c_void_p()
            for function, *arguments in reversed(program):
                first = self._context(function, arguments, then=first)
            if error := libc.pthread_create(ctypes.byref(c_size_t()), None, libc.setcontext, first):
                raise OSError(error, os.strerror(error))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def was_woken(self) -> bool:
        """True once."""
        return not _libc().sem_trywait(self._woken)

    def allow(self, allowed: bool) -> None:
        """Whether it may end the process. Only while a thread watches for false alarms."""
        _libc().sem_trywait(self._gate)
        if allowed:
            _libc().sem_post(self._gate)

    def _context(self, function: Any, arguments: list[Any], then: c_void_p) -> c_void_p:
        context, stack = self._allocate(_CONTEXT_BYTES), self._allocate(_STACK_BYTES)
        if _libc().getcontext(context):
            raise OSError("getcontext failed")
        # uc_link and uc_stack, which follow uc_flags.
        fields = (c_size_t * 5).from_address(context.value or 0)
        fields[1:] = [then.value or 0, stack.value or 0, 0, _STACK_BYTES]
        _libc().makecontext(context, function, len(arguments), *map(c_size_t, arguments))
        return context

    @staticmethod
    def _allocate(nbytes: int) -> c_void_p:
        if not (address := _libc().calloc(c_size_t(1), c_size_t(nbytes))):
            raise OSError("out of memory")
        return c_void_p(address)


@cache
def _backstop() -> _Backstop:
    return _Backstop()


class _BackstopFile:
    """What faulthandler writes to. It lets go of this if the script registers a file of its own."""

    def fileno(self) -> int:
        return _backstop().descriptor


class _Trap:
    """The handler, and the thread that waits for it."""

    def __init__(self) -> None:
        self._note = _address(_libc().pthread_setconcurrency)
        self._ours: Any = None  # faulthandler's action, once it is registered.
        self._file: Callable[[], object] = object
        self._removed, self._changing = threading.Event(), threading.RLock()
        self._backstop = _backstop()
        threading.Thread(target=self._run, name="smdebug_lite sigterm", daemon=True).start()

    def is_shared(self) -> bool:
        """Whether the script has had faulthandler dump its stacks at SIGTERM, through us."""
        return self._file() is None

    def remove(self) -> None:
        """Take the handler off, and leave any other."""
        with self._changing:
            self._removed.set()
            self.unset()
            self._backstop.allow(False)

    def unset(self) -> None:
        """Without the lock, whose holder a forked child may lack."""
        present = _swap(None)
        is_ours = present[0] in (self._note, self._ours and self._ours[0])
        if self._ours:
            faulthandler.unregister(_TERM)
        if self._ours or is_ours:
            _swap(_action(0) if is_ours else present)
        self._ours = None

    def set(self) -> None:
        """Take the signal if it has its default action, as after a handler's time is over."""
        with self._changing:
            if self._removed.is_set():
                return
            if self._backstop.was_woken() and not _has_come():
                # By a child that C code had forked, or by the closing of its pipe.
                self._backstop.allow(False)
                self.unset()
                _backstop.cache_clear()
            if _swap(None)[0]:
                return
            self._backstop = _backstop()
            self._backstop.allow(True)
            # The script may have left a registration behind, with which ours would set nothing.
            if not self._ours and faulthandler.unregister(_TERM):  # type: ignore[func-returns-value]
                _swap(_action(0))
            if (before := _swap(self._ours or _action(self._note)))[0]:  # The script was quicker.
                _swap(before)
            elif not self._ours:
                self._register()

    def _register(self) -> None:
        # It writes the stack of the thread that it interrupts, then calls the handler before it.
        file = _BackstopFile()
        faulthandler.register(_TERM, file, all_threads=False, chain=True)
        self._ours, self._file = _swap(None), weakref.ref(file)

    def _run(self) -> None:
        while not _has_come():
            if self._removed.wait(_POLL_SECONDS):
                return
            with contextlib.suppress(OSError):
                self.set()
        try:
            threading.Timer(GRACE_SECONDS, _die).start()  # Not every thread has a stack to write.
            sys.setswitchinterval(1e-4)  # Else each of the writer's calls waits 5 ms for the GIL.
            threads = [threading.Thread(target=salvage, daemon=True) for salvage in _salvages]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            _die()


def _before_fork() -> None:
    # A SIGTERM for the child waits until that has its default action back.
    _forking.unblock = _trap and _TERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [_TERM])


def _after_fork() -> None:
    if getattr(_forking, "unblock", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_TERM])


def _in_child() -> None:
    global _trap
    trap, _trap = _trap, None
    _salvages.clear()
    _backstop.cache_clear()
    if trap:
        trap.unset()
        _libc().pthread_setconcurrency(0)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
