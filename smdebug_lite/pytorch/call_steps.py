"""The adapter of a plain `Hook`, and what a step is to it.

1. Each call of a registered model begins a step, as in smdebug.
2. Once the user calls `mark_step`, only that does.
3. Where the model's calls cannot be seen (inside a compiled function, or `.forward()` called
   directly), an optimizer update ends a step, and whatever happens next begins one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled, nn
from torch.optim import Optimizer

from smdebug_lite.capture.session import Session
from smdebug_lite.pytorch import model_calls
from smdebug_lite.pytorch.adapter import NO_TRAINING, TorchAdapter
from smdebug_lite.pytorch.autograd_events import (
    BackwardWatch,
    UpdateWatch,
    is_nested_step,
    parameters_of,
)
from smdebug_lite.pytorch.model_calls import ModelCalls
from smdebug_lite.pytorch.phases import Phases
from smdebug_lite.torch_runtime.internals import in_reentrant_checkpoint


class CallSteps(TorchAdapter):
    """Between saved steps, it keeps one hook on each model and one on the optimizers."""

    no_step_advice = (
        "A step is a call of a model given to register_module. If that runs inside a compiled "
        "function, call hook.mark_step() before it."
    )

    def __init__(self, session: Session, snapshot: Callable[[Any], Any]) -> None:
        super().__init__(session, snapshot)
        self._calls: list[ModelCalls] = []
        self._marked = self._blind = False
        self._trains = False  # The current step can lead to gradients.
        self._unanswered_call = False  # A visible call has had no loss yet.
        self._updated_by: set[int] = set()
        self._ours: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._backward = BackwardWatch(self._on_blind_backward, lambda _: None, self._faults)
        self._phases: Phases | None = None  # While the profiler is on.
        self._parts.append(self._backward)

    def mark_step(self) -> None:
        self._marked = True
        self.adopt_compiled_in_place()
        self._begin(is_grad_enabled())

    def adopt_compiled_in_place(self) -> bool:
        return sum(calls.adopt_compiled_in_place() for calls in self._calls) > 0

    def on_value(self, prefix: str, values: list[Any]) -> None:
        if self._blind and self._loss_begins_step():
            self._begin(True)
        super().on_value(prefix, values)

    def _listen_to(self, model: nn.Module, label: str) -> None:
        self._ours.clear()
        self._updated_by.clear()
        self._calls.append(ModelCalls(model, label, self._on_call, self._on_return, self._faults))
        self._parts.append(self._calls[-1])

    def _watch_updates(self) -> UpdateWatch:
        return UpdateWatch(self._on_update, self._faults)

    def _adopt(self, wrapper: nn.Module, model: nn.Module) -> None:
        for calls in self._calls:
            if calls.model() in (model, model_calls.replica(model)):
                calls.adopt(wrapper)

    def _begin(self, grad_enabled: bool) -> None:
        session = self._session
        self._trains = grad_enabled and session.mode not in NO_TRAINING
        self._updated_by.clear()
        if session.begin_step():
            self._turn_to_due_step(self._trains, needs_losses=self._blind)
            profiler = session.profiler
            if profiler and profiler.enabled and not self._phases:
                self._phases = Phases(profiler, self._faults)
                self._parts.append(self._phases)

    def _on_call(self, label: str, args: Any, kwargs: Any, in_graph: bool) -> bool:
        if not self._marked:
            grad_enabled = is_grad_enabled() or in_reentrant_checkpoint()
            if self._blind:
                self._blind, self._unanswered_call = not grad_enabled, True
            self._begin(grad_enabled)
        if self._selection:
            self._save_call(label, args, kwargs, in_graph)
        is_timed = self._phases is not None and self._phases.forward_begins(label)
        return is_timed or self._selection is not None

    def _on_return(self, label: str, output: Any) -> None:
        if self._phases:
            self._phases.forward_ended(label)
        self._save_return(label, output)

    def _on_blind_backward(self, roots: object) -> None:
        if self._blind and self._session.mode not in NO_TRAINING and self._loss_begins_step():
            self._begin(True)

    def _on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        first = self._session.counter.at is None
        unexplained = first or id(optimizer) in self._updated_by
        if (unexplained or (self._blind and not self._trains)) and self._trains_ours(optimizer):
            self._follow_optimizer()
        self._updated_by.add(id(optimizer))
        if self.gradients:
            self.gradients.on_update(optimizer, skipped)
        if self._phases and not skipped:
            self._phases.update_begins()

    def _loss_begins_step(self) -> bool:
        """With no call in sight: whether a loss, or a backward pass, belongs to a new step."""
        if self._marked:
            return False
        if self._session.mode in NO_TRAINING:  # Each loss is a step, unless a call has begun one.
            seen, self._unanswered_call = self._unanswered_call, False
            return not seen
        return is_grad_enabled() and (bool(self._updated_by) or not self._trains)

    def _trains_ours(self, optimizer: Optimizer) -> bool:
        if self._marked:
            return False
        if optimizer not in self._ours:
            ids = self._models.parameter_ids()
            self._ours[optimizer] = any(id(p) in ids for p in parameters_of(optimizer))
        # Some scripts step once for nothing, to quieten a scheduler or to set the state up.
        return (
            self._ours[optimizer]
            and any(p.grad is not None for p in parameters_of(optimizer))
            and not is_nested_step()
        )

    def _follow_optimizer(self) -> None:
        """Begin the step of an update whose forward pass we did not see."""
        if not self.adopt_compiled_in_place():
            self._faults.notice(
                "unseen calls",
                "The model's calls cannot be seen: it runs inside a compiled function, or through "
                ".forward(). Steps follow the optimizer instead, and hold no activations.",
            )
        self._blind = True
        self._begin(True)
        self._losses.listen(True)
        self._backward.switch(True)
