"""Noticing an update that no optimizer is seen to make: by hand, or inside a compiled function."""

from __future__ import annotations

import torch
from torch import Tensor

from smdebug_lite.pytorch.watching.probes import Holder, Inventory, is_measurable, sample_of
from smdebug_lite.torch_runtime import device, sharding
from smdebug_lite.torch_runtime.internals import unobserved

_PARAMETERS, _ELEMENTS = 2, 256


class HandUpdates:
    """Compares a few weights after a backward pass and before the next call.

    That waits for a device, so it is `on` only until an optimizer has updated the model.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.on, self.was_seen = True, False
        self.before: list[tuple[int, Tensor]] = []
        self.holder = Holder(type(None), frozenset(), 0)
        self._inventory = inventory
        device.keep_from_children(self)

    def switch_off(self) -> None:
        """Something else tells of the updates."""
        self.on, self.before = False, []

    def expect(self) -> None:
        """A backward pass has ended."""
        parameters = self._inventory.parameters()
        trained = [n for n, p in enumerate(parameters) if p.requires_grad]
        self.holder.places = frozenset(trained)
        reached = [n for n in trained if parameters[n].grad is not None] or trained
        with unobserved():
            samples = ((place, self._sample(place)) for place in reached[-_PARAMETERS:])
            self.before = [(place, s.clone()) for place, s in samples if s is not None]

    def has_happened(self) -> bool:
        """Whether the weights have changed since. It is asked once."""
        before, self.before = self.before, []
        with unobserved():
            pairs = [(old, self._sample(place)) for place, old in before]
            # Of a model that has been freed, the last update is taken on trust.
            changed = any(
                not torch.equal(old, new.to(old))
                if new is not None and new.numel()
                else self.was_seen
                for old, new in pairs
            )
        self.was_seen |= changed
        return changed

    def _sample(self, place: int) -> Tensor | None:
        known = place < len(self._inventory.homes)
        weight = sharding.local(self._inventory.parameter(place)) if known else None
        is_sound = weight is not None and is_measurable(weight) and weight.layout is torch.strided
        return sample_of(weight.detach(), _ELEMENTS) if weight is not None and is_sound else None
