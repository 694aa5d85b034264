"""What else in the process bears on a step: a model's parts, data loaders and the loss scaler."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.jit import ScriptModule
from torch.utils.data import dataloader

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import Patch
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.watching.clock import PhaseClock


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and theirs where a child is only a container."""
    for child in module.children():
        # A metric's value is no loss, and a replay would add to its state.
        if any(base.__module__.startswith("torchmetrics.") for base in type(child).__mro__):
            continue
        scripted = isinstance(child, ScriptModule)  # Its class has no `forward` to look at.
        if not scripted and type(child).forward is nn.Module.forward:
            yield from callable_children(child)
        else:
            yield child


class LoaderTimer:
    """Tells the clock how long the training thread waits for any DataLoader."""

    def __init__(self, clock: PhaseClock, faults: Faults) -> None:
        self._attempt = faults.attempt
        self.thread = threading.get_ident()
        self._clock: PhaseClock | None = clock
        self._patch = Patch(dataloader._BaseDataLoaderIter, "__next__", self._timed)

    def remove(self) -> None:
        """Stop timing."""
        self._clock = None
        self._patch.undo()

    def _timed(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(fetch)
        def timed(iterator: Any) -> Any:
            clock = None if is_compiling() else self._clock
            if clock is None or threading.get_ident() != self.thread:
                return fetch(iterator)
            self._clock, began = None, self._attempt(clock.loader_begins)  # Loaders may nest.
            try:
                return fetch(iterator)
            finally:
                self._clock = clock
                if began:
                    self._attempt(clock.loader_ends, *began)

        return timed


class ScaledLoss:
    """Remembers the loss that GradScaler was last given, whose scaled form may overflow."""

    def __init__(self, faults: Faults) -> None:
        self._note = contained(self._remember, faults)
        self._last: tuple[Tensor | None, Tensor | None] = None, None
        self._patch = Patch(GradScaler, "scale", self._noting)

    def take(self) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the plain loss, if the one that is about to go backward is scaled."""
        last, self._last = self._last, (None, None)
        return last

    def remove(self) -> None:
        """Stop listening."""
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
            self._last = scaler._scale, outputs.detach().reshape(()) if is_loss else None
