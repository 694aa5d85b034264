"""What a framework's adapter gives the profiler, through `Profiler.attach`.

Every method is called on the training thread, between steps. One may raise: the range that it
served is then given up, with a warning, and training goes on.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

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


class Patch:
    """Puts a wrapper in place of a class's or a module's function, until `undo`."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._original = owner, name, getattr(owner, name)
        self._wrapper = wrap(self._original)
        setattr(owner, name, self._wrapper)

    def undo(self) -> bool:
        """Put the original back. False if someone has wrapped our wrapper since: both stay."""
        on_top = getattr(self._owner, self._name) is self._wrapper
        if on_top:
            setattr(self._owner, self._name, self._original)
        return on_top
