"""Noticing a backward pass without hooks on parameters, which cost time even once removed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch.activations import tensors_in
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.internals import after_backward, backward_id


class BackwardWatch:
    """Calls `on_end(start_us)` once after each backward pass through a watched output."""

    def __init__(self, on_end: Callable[[int], None], faults: Faults) -> None:
        self._on_end = contained(on_end, faults)
        self._reached = contained(self._on_reached, faults)
        self._last_pass = -1

    def watch(self, output: Any) -> None:
        """The hooks live on the output's graph, and go when that does."""
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._reached)

    def _on_reached(self, gradients: Any) -> None:
        if backward_id() != self._last_pass:
            self._last_pass, start_us = backward_id(), now_us()
            after_backward(lambda: self._on_end(start_us))
