"""Noticing backward passes, at autograd's entry. Hooks on parameters cost even once removed."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import Patch
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.internals import BACKWARD_ENTRY, backward_id


class BackwardWatch:
    """While on, calls `on_begin(roots)` and `on_end(error or None)` around each backward pass.

    That means `backward()`; and `torch.autograd.grad` too, unless `only_accumulating`.
    """

    _watches: ClassVar[tuple[BackwardWatch, ...]] = ()
    _patch: ClassVar[Patch | None] = None

    def __init__(
        self,
        on_begin: Callable[[tuple[Tensor, ...]], None],
        on_end: Callable[[BaseException | None], None],
        faults: Faults,
        only_accumulating: bool = True,
    ) -> None:
        self._on_begin, self._on_end = contained(on_begin, faults), contained(on_end, faults)
        self._only_accumulating = only_accumulating
        self._on = False

    def switch(self, on: bool) -> None:
        """Start or stop watching. Autograd is left untouched while no watch is on."""
        if on is self._on:
            return
        cls, self._on = BackwardWatch, on
        cls._watches = (*(watch for watch in cls._watches if watch is not self), *[self] * on)
        if on and cls._patch is None:
            cls._patch = Patch(torch.autograd, BACKWARD_ENTRY, _watched)
        elif not cls._watches and cls._patch and cls._patch.undo():
            cls._patch = None

    def remove(self) -> None:
        """Stop watching."""
        self.switch(False)


def _watched(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def watched(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or backward_id() != -1:  # Checkpointing runs one pass within another.
            return run(roots, *args, **kwargs)
        watches = BackwardWatch._watches
        if not kwargs.get("accumulate_grad"):
            watches = tuple(watch for watch in watches if not watch._only_accumulating)
        for watch in watches:
            watch._on_begin(roots)
        try:
            gradients = run(roots, *args, **kwargs)
        except Exception as error:
            for watch in watches:
                watch._on_end(error)
            raise
        for watch in watches:
            watch._on_end(None)
        return gradients

    return watched
