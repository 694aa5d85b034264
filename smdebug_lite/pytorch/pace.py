"""What a step is in PyTorch. This only decides; the hook acts.

1. Each call of a registered model begins a step, as in smdebug.
2. Once the user calls `mark_step`, only that does.
3. Where the model's calls cannot be seen (inside a compiled function, or `.forward()` called
   directly), an optimizer update ends a step, and whatever happens next begins one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from smdebug_lite.pytorch.optimizers import is_nested_step, parameters_of


class Pace:
    """Says whether an event begins a step. `parameter_ids` gives those of the registered models."""

    def __init__(self, parameter_ids: Callable[[], set[int]]) -> None:
        self.marked = False
        self.blind = False
        self.trains = False  # The current step can lead to gradients.
        self.unanswered_call = False  # A visible call has had no loss yet.
        self._parameter_ids = parameter_ids
        self._updated_by: set[int] = set()
        self._ours: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    def began(self, trains: bool) -> None:
        """A step has begun, for whatever reason."""
        self.trains = trains
        self._updated_by.clear()

    def loss_begins_step(self, evaluating: bool) -> bool:
        """Whether a loss that is computed now, or a backward pass, belongs to a new step."""
        if not self.blind or self.marked:
            return False
        if evaluating:  # Each loss is a step of its own, unless a visible call has begun one.
            seen, self.unanswered_call = self.unanswered_call, False
            return not seen
        return torch.is_grad_enabled() and (bool(self._updated_by) or not self.trains)

    def update_begins_step(self, optimizer: Optimizer, first: bool) -> bool:
        """Whether this update had no visible call before it. `first`: no step has begun yet."""
        unexplained = first or id(optimizer) in self._updated_by or (self.blind and not self.trains)
        if self.marked or not unexplained:
            return False
        if optimizer not in self._ours:
            ids = self._parameter_ids()
            self._ours[optimizer] = any(id(p) in ids for p in parameters_of(optimizer))
        # Some scripts step once for nothing, to quieten a scheduler or to set the state up.
        return (
            self._ours[optimizer]
            and any(p.grad is not None for p in parameters_of(optimizer))
            and not is_nested_step()
        )

    def updated(self, optimizer: Optimizer) -> None:
        """An update is under way in the current step."""
        self._updated_by.add(id(optimizer))

    def forget_optimizers(self) -> None:
        """The registered models have changed."""
        self._ours.clear()
        self._updated_by.clear()
