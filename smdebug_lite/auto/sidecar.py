"""The process that diagnoses a watched job, as that job sees it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Callable

from smdebug_lite.auto import telling
from smdebug_lite.auto.telling import Report
from smdebug_lite.core.log import logger
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.storage.children import start_python


class Sidecar:
    """Calls `on_report` from a thread of its own, with each report but the final one."""

    def __init__(self, run: str, stop_on: list[str], on_report: Callable[[Report], object]) -> None:
        self._on_report = on_report
        self._final: Report | None = None
        self._finishing = False
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = start_python("smdebug_lite.auto.following", run, *stop_on, **pipes)
        self._thread = HiddenThread("live", self._listen)

    def finish(self) -> Report:
        """The run has ended. Wait for the final report, and leave no process."""
        self._finishing = True
        try:
            if self._process.stdin and self._process.poll() is None:
                with contextlib.suppress(OSError):
                    os.write(self._process.stdin.fileno(), b"\n")
            self._thread.join(telling.PATIENCE_SECONDS)
            late = self._thread.is_alive()
        finally:
            self._process.kill()
            self._thread.join(1)
            if self._process.stdin:
                self._process.stdin.close()
        why = f"it took over {telling.PATIENCE_SECONDS:g} s" if late else "its process had ended"
        return self._final or Report(final=True, error=why)

    def _listen(self) -> None:
        assert self._process.stdout
        # Not the buffered reader: a forked child would find its lock taken for good.
        with self._process.stdout as pipe:
            rest = b""
            while chunk := os.read(pipe.fileno(), 1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self._hear(line)
        status = self._process.wait()
        if not self._finishing:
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
