"""Whether a rank's own gradients were finite, before they were mixed with those of the others.

Averaging keeps the boundary between finite and other gradients from layer to layer, but erases it
from rank to rank. A NaN flows back to the first layers, so a hook on one small parameter there sees
it in time: before DDP's buckets, and before FSDP's reduce-scatter.
"""

from __future__ import annotations

import cmath
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import unserializable_hook

from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch import device, sharding
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.internals import unobserved
from smdebug_lite.pytorch.watching.inventory import Inventory
from smdebug_lite.pytorch.watching.probes import is_measurable
from smdebug_lite.pytorch.watching.readings import Reader

_SMALL = 1 << 14


class OwnGradient:
    """Calls `on_sum(place, reading)` in each pass: 0 if that parameter's gradient is finite."""

    def __init__(
        self,
        inventory: Inventory,
        reader: Reader,
        on_sum: Callable[[int, Any], None],
        faults: Faults,
    ) -> None:
        self._inventory, self._reader, self._on_sum = inventory, reader, on_sum
        self._look = contained(self._looked, faults)
        self._place = 0
        self._hooked: Callable[[], Tensor | None] = lambda: None
        self._handle: Any = None

    def backward_begins(self) -> None:
        """Have the hook on a parameter that trains."""
        hooked, inventory = self._hooked(), self._inventory
        if hooked is not None and hooked.requires_grad:
            return
        self.remove()
        sizes = inventory.layout.sizes
        trained = [n for n in range(len(sizes)) if inventory.in_graph(n).requires_grad]
        if trained:
            self._place = min(trained, key=lambda place: max(sizes[place], _SMALL))
            parameter = inventory.in_graph(self._place)

            @unserializable_hook
            def look(gradient: Tensor | None) -> None:
                if gradient is not None and not is_compiling():
                    self._look(gradient)

            self._hooked, self._handle = weakref.ref(parameter), parameter.register_hook(look)

    def remove(self) -> None:
        """Take the hook off."""
        if self._handle:
            self._handle.remove()
        self._hooked, self._handle = lambda: None, None

    def _looked(self, gradient: Tensor) -> None:
        if device.is_capturing():
            return
        if type(gradient) is not Tensor and not is_measurable(gradient := sharding.local(gradient)):
            return
        if self._reader.is_prompt(gradient) and cmath.isfinite(gradient.sum().item()):
            self._on_sum(self._place, 0)
            return
        with unobserved():
            # Zero times a finite value is zero, so this sum cannot overflow.
            self._on_sum(self._place, self._reader.read(gradient.detach().mul(0).sum()))
