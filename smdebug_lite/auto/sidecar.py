"""The process that diagnoses a watched job, as that job sees it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable

from smdebug_lite.auto import telling
from smdebug_lite.auto.telling import Report, Teller
from smdebug_lite.core.log import logger
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.storage.children import start_python

_MODULE = "smdebug_lite.auto.following"
# How long the script's exit waits for the verdict.
_EXIT_SECONDS = 1.5


class Sidecar:
    """Calls `on_report` from a thread of its own, with each report but the final one."""

    def __init__(self, run: str, stop_on: list[str], on_report: Callable[[Report], object]) -> None:
        self._on_report = on_report
        self._final: Report | None = None
        self._finishing = False
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with contextlib.ExitStack() as stack:
            lent: list[int] = []  # The job's standard error, for a verdict that outlasts the job.
            with contextlib.suppress(OSError):
                lent += [os.dup(2)] if os.name == "posix" and sys.__stderr__ else []
            for descriptor in lent:
                stack.callback(os.close, descriptor)
            arguments = run, str(lent[0] if lent else ""), *stop_on
            self._process = start_python(_MODULE, *arguments, pass_fds=lent, **pipes)
        self._thread = HiddenThread("live", self._listen)

    def finish_or_leave(self, teller: Teller) -> Report | None:
        """The script is exiting. A verdict that takes long is left to the process to tell."""
        self._finishing = True
        self._send(b"")
        self._thread.join(_EXIT_SECONDS)
        if not self._thread.is_alive():
            return self.finish()
        self._on_report = lambda report: None
        self._send(teller.encode())
        self._process.returncode = 0  # Or else Python warns that it is still running.
        return None

    def finish(self) -> Report:
        """The run has ended. Wait for the final report, and leave no process."""
        self._finishing = True
        try:
            self._send(b"")
            self._thread.join(telling.PATIENCE_SECONDS)
            late = self._thread.is_alive()
        finally:
            self._process.kill()
            self._process.wait()
            self._thread.join(1)
            if self._process.stdin:
                self._process.stdin.close()
        why = f"it took over {telling.PATIENCE_SECONDS:g} s" if late else "its process had ended"
        return self._final or Report(final=True, error=why)

    def _send(self, line: bytes) -> None:
        if self._process.stdin and self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), line + b"\n")

    def _listen(self) -> None:
        assert self._process.stdout
        # Not the buffered reader: a forked child would find its lock taken for good.
        with self._process.stdout as pipe:
            rest = b""
            while chunk := os.read(pipe.fileno(), 1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._hear(line)
        if not self._finishing:
            status = self._process.wait()
            logger.warning(
                "The live diagnosis has ended, with status %s. Training and recording go on.",
                status,
            )

    def _hear(self, line: bytes) -> None:
        try:
            report = Report(**json.loads(line))
        except (ValueError, TypeError):  # A site's own start-up code may print.
            return
        if report.final:
            self._final = report
        else:
            self._on_report(report)
