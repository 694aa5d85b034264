"""Saving gradients as the optimizer uses them: accumulated, unscaled and clipped.

A due step is held open until each wanted parameter's next update. A parameter that no optimizer
holds is read at the end of the next backward pass.
"""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.core.records import Keep
from smdebug_lite.pytorch.models import Slot
from smdebug_lite.pytorch.optimizers import UpdateWatch, existing_optimizers, parameters_of

OVERFLOW = "gradient_overflow"
NOT_APPLIED = "gradients_not_applied"

# A held step delays all later ones, so it gives up after this many steps, or once another optimizer
# has made this many updates.
MAX_WAIT_STEPS = 1000
MAX_WAIT_UPDATES = 20


@dataclass(slots=True)
class _Wanted:
    keep: Keep
    parameter: Tensor
    # The gradient that was there when the step began, so that a stale one is not taken for its own.
    earlier: weakref.ref[Tensor] | None
    earlier_version: int

    def fresh_gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        if gradient is None or self.earlier is None or self.earlier() is not gradient:
            return gradient
        return gradient if gradient._version != self.earlier_version else None


@dataclass(slots=True)
class _Wait:
    step: OpenStep
    for_update: dict[int, _Wanted] = field(default_factory=dict)
    for_backward: dict[int, _Wanted] = field(default_factory=dict)
    updates: Counter[int] = field(default_factory=Counter)


class Gradients:
    """The steps that wait for gradients."""

    def __init__(self, recorder: Recorder, updates: UpdateWatch) -> None:
        self.waits: list[_Wait] = []
        self._recorder = recorder
        self._updates = updates
        self._optimizers: weakref.WeakSet[Optimizer] | None = None

    def begin(self, step: OpenStep, slots: list[Slot]) -> None:
        """Hold `step` for the gradients of those parameters that are not frozen now."""
        if self._optimizers is None:
            self._optimizers = weakref.WeakSet(existing_optimizers())
        optimized = {id(p) for optimizer in self._optimizers for p in parameters_of(optimizer)}
        wait = _Wait(step)
        for slot in slots:
            parameter = slot.parameter()
            if parameter is not None and parameter.requires_grad:
                old = parameter.grad
                earlier = (None, 0) if old is None else (weakref.ref(old), old._version)
                group = wait.for_update if id(parameter) in optimized else wait.for_backward
                group[id(parameter)] = _Wanted(slot.keep, parameter, *earlier)
        if wait.for_update or wait.for_backward:
            step.held = True
            self.waits.append(wait)
            self._updates.watch_scaler(True)

    def needs_backward(self) -> bool:
        """Whether `on_backward` has anything to do."""
        return any(wait.for_backward for wait in self.waits)

    def on_backward(self) -> None:
        """Save the gradients that no optimizer will use."""
        for wait in self.waits:
            self._save_fresh(wait.step, wait.for_backward)
        self._release_finished()

    def on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        """Save the gradients that `optimizer` is about to apply, or that GradScaler rejected."""
        if self._optimizers is not None and optimizer not in self._optimizers:
            self._optimizers.add(optimizer)  # It was made after the search for them.
        if not self.waits:
            return
        # A fused optimizer gets scaled gradients, and unscales and checks them in its own kernel.
        scale = getattr(optimizer, "grad_scale", None)
        found_inf = getattr(optimizer, "found_inf", None)
        parameters = list(parameters_of(optimizer))
        for wait in self.waits:
            wait.updates[id(optimizer)] += 1
            took_part = False
            for parameter in parameters:
                key = id(parameter)
                if wanted := wait.for_update.pop(key, None) or wait.for_backward.pop(key, None):
                    took_part, gradient = True, parameter.grad
                    if gradient is not None:
                        if isinstance(scale, Tensor):
                            gradient = gradient / scale.to(gradient.device)
                        self._recorder.save(wait.step, wanted.keep, gradient)
            if took_part:
                self._save_fresh(wait.step, wait.for_backward)
                if skipped or (isinstance(found_inf, Tensor) and found_inf.item()):
                    _mark(wait.step, OVERFLOW)
            if wait.updates[id(optimizer)] >= MAX_WAIT_UPDATES:
                self._give_up(wait)
        self._release_finished()

    def give_up_before(self, step_number: float) -> None:
        """Stop waiting for steps older than this, and keep what gradients they have by now."""
        if self.waits and self.waits[0].step.at.step < step_number:
            for wait in self.waits:
                if wait.step.at.step < step_number:
                    self._give_up(wait)
            self._release_finished()

    def _give_up(self, wait: _Wait) -> None:
        self._save_fresh(wait.step, wait.for_backward)
        if self._save_fresh(wait.step, wait.for_update):
            _mark(wait.step, NOT_APPLIED)

    def _save_fresh(self, step: OpenStep, group: dict[int, _Wanted]) -> bool:
        found = False
        for wanted in group.values():
            if (gradient := wanted.fresh_gradient()) is not None:
                self._recorder.save(step, wanted.keep, gradient)
                found = True
        group.clear()
        return found

    def _release_finished(self) -> None:
        for wait in self.waits:
            wait.step.held = bool(wait.for_update or wait.for_backward)
        self.waits = [wait for wait in self.waits if wait.step.held]
        if not self.waits:
            self._updates.watch_scaler(False)
        self._recorder.publish_ready()


def _mark(step: OpenStep, mark: str) -> None:
    if mark not in step.marks:
        step.marks.append(mark)
