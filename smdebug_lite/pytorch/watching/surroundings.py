"""What else in the process bears on a step: data loaders, other ranks and the loss scaler."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from smdebug_lite.capture.flight.clock import Clock
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import Patch
from smdebug_lite.profiler.marks import COMMUNICATION, DATA, GAP
from smdebug_lite.pytorch.attach import contained


class LoaderTimer:
    """Tells the clock how long the training thread waits for any DataLoader."""

    def __init__(self, clock: Clock, faults: Faults) -> None:
        self._attempt, self._clock, self._on = faults.attempt, clock, True
        self._patch = Patch(dataloader._BaseDataLoaderIter, "__next__", self._timed)

    def remove(self) -> None:
        """Stop timing."""
        self._on = False
        self._patch.undo()

    def _timed(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(fetch)
        def timed(iterator: Any) -> Any:
            if is_compiling() or not self._on or get_ident() != self._clock.thread:
                return fetch(iterator)
            before = self._attempt(self._clock.interrupt, DATA)
            try:
                return fetch(iterator)
            finally:
                self._attempt(self._clock.resume, GAP if before is None else before)

        return timed


class WaitMarks:
    """Tells the clock of the waits for other ranks."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._before = clock, GAP

    def wait_begins(self, name: str) -> None:
        """The rank starts to wait."""
        self._before = self._clock.interrupt(COMMUNICATION, name)

    def wait_ends(self, failed: bool) -> None:
        """If the collective has failed, the crash that follows is filed under communication."""
        if not failed:
            self._clock.resume(self._before)


class ScaledLoss:
    """Remembers the loss that GradScaler was last given, whose scaled form may overflow."""

    def __init__(self, faults: Faults) -> None:
        self._note = contained(self._remember, faults)
        self.latest: tuple[Tensor | None, Tensor | None] | None = None
        self._patch: Patch | None = None

    def listen(self) -> None:
        """Begin."""
        self._patch = Patch(GradScaler, "scale", self._noting)

    def take(self, root: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the plain loss of the one that is about to go backward."""
        (scale, plain), self.latest = self.latest or (None, None), None
        return scale, root if root is None or plain is None else plain

    def remove(self) -> None:
        """Stop listening."""
        self.latest = None
        if self._patch:
            self._patch.undo()

    def _noting(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(scale)
        def noting(scaler: GradScaler, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            self._note(scaler, outputs)
            return scaled

        return noting

    def _remember(self, scaler: GradScaler, outputs: Any) -> None:
        if scaler.is_enabled():
            is_loss = isinstance(outputs, Tensor) and outputs.numel() == 1
            self.latest = scaler._scale, outputs.detach().reshape(()) if is_loss else None
