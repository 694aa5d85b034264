"""Noticing backward passes, at autograd's entry. Hooks on parameters cost even once removed."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import SharedPatches
from smdebug_lite.pytorch.internals import BACKWARD_ENTRY, backward_id

_hears_all = attrgetter("_hears_all")


class BackwardWatch:
    """While on, calls `on_begin(roots)` and `on_end(error or None)` around each backward pass.

    That means `backward()`; and `torch.autograd.grad` too, unless `only_accumulating`.
    """

    def __init__(
        self,
        on_begin: Callable[[tuple[Tensor, ...]], None],
        on_end: Callable[[BaseException | None], None],
        faults: Faults,
        only_accumulating: bool = True,
    ) -> None:
        self._on_begin, self._on_end, self._faults = on_begin, on_end, faults
        self._hears_all = not only_accumulating
        self._on = False

    def switch(self, on: bool) -> None:
        """Start or stop watching. Autograd is left untouched while no watch is on."""
        if on is not self._on:
            self._on = on
            (_patches.hold if on else _patches.release)(self)

    def remove(self) -> None:
        """Stop watching."""
        self.switch(False)


def _watched(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def watched(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or backward_id() != -1:  # Checkpointing runs one pass within another.
            return run(roots, *args, **kwargs)
        watches = _patches.holders
        if not kwargs.get("accumulate_grad"):
            watches = tuple(filter(_hears_all, watches))
        for watch in watches:
            try:
                watch._on_begin(roots)
            except Exception as ours:
                watch._faults.absorb(ours)
        try:
            gradients = run(roots, *args, **kwargs)
        except Exception as error:
            for watch in watches:
                watch._faults.attempt(watch._on_end, error)
            raise
        for watch in watches:
            try:
                watch._on_end(None)
            except Exception as ours:
                watch._faults.absorb(ours)
        return gradients

    return watched


_patches = SharedPatches(lambda: [(torch.autograd, BACKWARD_ENTRY, _watched)])
