"""Forward, backward and optimizer spans for the profiler's timeline, by the host's clock."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.faults import Faults
from smdebug_lite.profiler.plugs import Patch
from smdebug_lite.profiler.session import Profiler
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.internals import backward_id


class Phases:
    """Call its methods only while the profiler is enabled."""

    def __init__(self, profiler: Profiler, faults: Faults) -> None:
        self._profiler = profiler
        self._faults = faults
        self._backward: Patch | None = None
        self._forward_began: dict[str, int] = {}
        self._update_began: int | None = None
        self._label = ""
        self._after_update: Any = None

    def forward_begins(self, label: str) -> None:
        """A model is about to run."""
        if self._backward is None:
            # Hooks on each step's graph would double the timeline's cost, and miss the loss.
            self._backward = Patch(torch.autograd, "_engine_run_backward", self._timed_backward)
        self._forward_began[label] = now_us()

    def forward_ended(self, label: str) -> None:
        """It has returned."""
        if (began := self._forward_began.pop(label, None)) is not None:
            self._profiler.add_span("Forward", label, began, now_us())
            self._label = label

    def update_begins(self) -> None:
        """An optimizer has its gradients, and is about to apply them."""
        if self._after_update is None:
            hook = contained(self._update_ended, self._faults)
            self._after_update = register_optimizer_step_post_hook(hook)
        self._update_began = now_us()

    def remove(self) -> None:
        """Stop listening to autograd and to optimizers."""
        if self._backward is not None:
            self._backward.undo()
        if self._after_update is not None:
            self._after_update.remove()

    def _timed_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def timed_backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or backward_id() != -1:  # Checkpointing runs one pass in another.
                return run(*args, **kwargs)
            start_us = now_us()
            gradients = run(*args, **kwargs)
            self._profiler.add_span("Backward", self._label, start_us, now_us())
            return gradients

        return timed_backward

    def _update_ended(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        began, self._update_began = self._update_began, None
        if began is not None:
            self._profiler.add_span("Optimizer", type(optimizer).__name__, began, now_us())
