"""What a framework's adapter gives the profiler, through `Profiler.attach`.

Every method is called on the training thread, between steps. One may raise: the range that it
served is then given up, with a warning, and training goes on.
"""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage.trace_writer import Span


class ProfilerBusy(SMDebugRuntimeError):
    """The script runs a profiler of its own, which has the right of way."""


class Tracer(Protocol):
    """A framework's own profiler."""

    # Whether its traces hold the waits for tf.data, which nothing else can see.
    sees_loader: bool

    def start(self, folder: Path) -> None:
        """Start to record. The trace goes under `folder`, in a format of `trace_import`."""

    def stop(self) -> None:
        """Stop, and leave the trace. Raises ProfilerBusy if it had to give way meanwhile."""

    def abandon(self) -> None:
        """In a forked child: collect nothing more, and write nothing."""


class LoaderTap(Protocol):
    """Times a framework's data loaders."""

    def start(self) -> None:
        """Start to collect spans."""

    def take(self) -> list[Span]:
        """The spans since the last call. Those of the waits belong to the step that now begins."""

    def stop(self) -> None:
        """Stop, and leave nothing behind."""
