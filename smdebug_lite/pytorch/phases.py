"""Forward, backward, optimizer and communication spans for the timeline, by the host's clock."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.faults import Faults
from smdebug_lite.profiler.marks import SHORTEST_WAIT_US
from smdebug_lite.profiler.session import Profiler
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.backward import BackwardWatch
from smdebug_lite.pytorch.profiling_waits import Waits


class Phases:
    """For a plain hook. It does nothing while the profiler is not enabled."""

    def __init__(self, profiler: Profiler, faults: Faults) -> None:
        self._profiler = profiler
        self._backward = BackwardWatch(
            self._backward_begins, self._backward_ended, faults, only_accumulating=False
        )
        self._waits = Waits(self, faults)
        self._backward_began = 0
        self._forward_began: dict[str, int] = {}
        self._update_began: int | None = None
        self._label, self._wait = "", ("", 0)
        self._after_update = register_optimizer_step_post_hook(
            contained(self._update_ended, faults)
        )
        self._backward.switch(True)

    def forward_begins(self, label: str) -> bool:
        """A model is about to run. Says whether its return matters."""
        if self._profiler.enabled:
            self._forward_began[label] = now_us()
        return self._profiler.enabled

    def forward_ended(self, label: str) -> None:
        """It has returned."""
        if (began := self._forward_began.pop(label, None)) is not None:
            self._profiler.add_span("Forward", label, began, now_us())
            self._label = label

    def update_begins(self) -> None:
        """An optimizer has its gradients, and is about to apply them."""
        self._update_began = now_us()

    def wait_begins(self, name: str) -> None:
        """The rank starts to wait for the others."""
        self._wait = name, now_us()

    def wait_ends(self, failed: bool) -> None:
        """It goes on."""
        if (end_us := now_us()) - self._wait[1] >= SHORTEST_WAIT_US:
            self._profiler.add_wait(*self._wait, end_us)

    def remove(self) -> None:
        """Stop listening to autograd and to optimizers."""
        for part in (self._backward, self._waits, self._after_update):
            part.remove()

    def _backward_begins(self, roots: tuple[Any, ...]) -> None:
        if self._profiler.enabled:
            self._waits.backward_begins(roots)
        self._backward_began = now_us()

    def _backward_ended(self, error: object) -> None:
        self._waits.backward_ended(error is not None)
        self._profiler.add_span("Backward", self._label, self._backward_began, now_us())

    def _update_ended(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        began, self._update_began = self._update_began, None
        if began is not None:
            self._profiler.add_span("Optimizer", type(optimizer).__name__, began, now_us())
