"""Passing signals on to a child in our process group, without doubling those that it got itself.

Ctrl-C, `timeout` and most schedulers signal the whole group. A handler cannot tell that from a
signal for this process alone, so a witness waits in the group, and is asked whether it got one too.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import deque
from typing import Any, NoReturn

_NAMES = "HUP INT QUIT TERM USR1 USR2 ALRM ABRT XCPU".split()  # noqa: SIM905
_POLL_SECONDS = 0.05
# It starts with the signals blocked. Asked for one by its number, it says whether that is pending.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    came = asked[0] in signal.sigpending()
    if came:
        signal.sigwait([asked[0]])
    os.write(1, bytes([came]))
"""


class Relay:
    """A context in which signals do not end this process. For the main thread."""

    def __enter__(self) -> Relay:
        numbers = (
            getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")
        )
        # One that is ignored, as under nohup, stays so for the child.
        handled = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
        self.received: deque[int] = deque()
        self._before = {n: signal.signal(n, self._note) for n in handled}
        self._witness: subprocess.Popen[bytes] | None = None
        if not hasattr(signal, "pthread_sigmask"):  # Windows' console signals every process on it.
            return self
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        try:
            self._witness = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._witness:
            with self._witness:
                self._witness.kill()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def wait_for(self, child: subprocess.Popen[bytes]) -> int:
        """Pass signals on until the child has ended, and give its return code."""
        while child.poll() is None:
            waiting = [self.received.popleft() for _ in range(len(self.received))]
            time.sleep(_POLL_SECONDS)  # Also lets a sender get round to the witness.
            for number in dict.fromkeys(waiting if self._witness else ()):
                with contextlib.suppress(ProcessLookupError):
                    if not self._witnessed(number) or os.getpgid(child.pid) != os.getpgrp():
                        child.send_signal(number)
                    else:  # `timeout` signals us, and then the group.
                        while number in self.received:
                            self.received.remove(number)
                        self._witnessed(number)
        self.received.clear()
        return child.returncode

    def _note(self, number: int, frame: Any) -> None:
        self.received.append(number)

    def _witnessed(self, number: int) -> bool:
        assert self._witness and self._witness.stdin and self._witness.stdout
        try:
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"\1"
        except OSError:
            return False


def die_by(number: int) -> NoReturn:
    """End this process by a signal, with no core file to replace the child's."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no other action.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # A container's first process is spared its own signals.
