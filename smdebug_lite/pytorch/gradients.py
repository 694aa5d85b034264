"""Saving gradients as the optimizer uses them: accumulated, unscaled and clipped.

A due step is held open until each wanted parameter's next update. A parameter that no optimizer
holds is read at the end of the next backward pass. If the script clears the gradients with no
update, as it may when they are not finite, the step gets those that were cleared.
"""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.core.records import Keep
from smdebug_lite.pytorch import census
from smdebug_lite.pytorch.autograd_events import BackwardWatch, UpdateWatch, parameters_of
from smdebug_lite.pytorch.models import Slot
from smdebug_lite.torch_runtime import device, sharding

OVERFLOW = "gradient_overflow"
NOT_APPLIED = "gradients_not_applied"

# A held step delays all later ones, so it gives up after this many steps, or once another optimizer
# has made this many updates.
MAX_WAIT_STEPS = 1000
MAX_WAIT_UPDATES = 20


@dataclass(slots=True)
class _Wait:
    step: OpenStep
    # By each parameter's identity.
    for_update: dict[int, tuple[Keep, Tensor]] = field(default_factory=dict)
    for_backward: dict[int, tuple[Keep, Tensor]] = field(default_factory=dict)
    # What the latest backward pass left, with its version, until an update takes part in the step.
    pending: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    updates: Counter[int] = field(default_factory=Counter)
    saw_update: bool = False


class Gradients:
    """The steps that wait for gradients."""

    def __init__(self, recorder: Recorder, updates: UpdateWatch) -> None:
        self.waits: list[_Wait] = []
        self._recorder = recorder
        self._updates = updates
        self._backward = BackwardWatch(self._before_backward, self._after_backward, recorder.faults)
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # As far as known.
        self._searched = False

    def begin(self, step: OpenStep, slots: list[Slot]) -> None:
        """Hold `step` for these parameters' gradients."""
        optimized = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        wait = _Wait(step)
        for slot in slots:
            parameter = slot.home.parameter()
            if parameter is not None and id(parameter) in optimized:  # It may yet be thawed.
                wait.for_update[id(parameter)] = slot.keep, parameter
            elif parameter is not None and parameter.requires_grad:
                wait.for_backward[id(parameter)] = slot.keep, parameter
        if wait.for_backward and not self._searched:  # Their optimizer may be a new one.
            self._searched = True
            self.optimizers.update(census.instances(Optimizer))
            self.begin(step, slots)
        elif wait.for_update or wait.for_backward:
            step.held = True
            self.waits.append(wait)
            self._listen(True)

    def on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        """Save the gradients that `optimizer` is about to apply, or that GradScaler rejected."""
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
        if not self.waits or device.is_capturing():
            return
        # A fused optimizer gets scaled gradients, and unscales and checks them in its own kernel.
        scale = getattr(optimizer, "grad_scale", None)
        found_inf = getattr(optimizer, "found_inf", None)
        keys = dict.fromkeys(id(parameter) for parameter in parameters_of(optimizer))
        for wait in self.waits:
            wait.updates[id(optimizer)] += 1
            taken = [wait.for_update.get(k) or wait.for_backward.get(k) for k in keys]
            for keep, parameter in filter(None, taken):
                if (gradient := parameter.grad) is not None:
                    self._recorder.save(wait.step, keep, _unscaled(gradient, scale))
            if any(taken):
                # In one go, and only now: Ctrl-C must not leave the step half of its gradients.
                left = {k: slot for k, slot in wait.for_update.items() if k not in keys}
                wait.saw_update, wait.pending = True, {}
                wait.for_update, wait.for_backward = left, {}
                if skipped or (isinstance(found_inf, Tensor) and found_inf.item()):
                    _mark(wait.step, OVERFLOW)
            if wait.updates[id(optimizer)] >= MAX_WAIT_UPDATES:
                self._give_up(wait)
        self._release_finished()

    def review(self, oldest_step: float) -> None:
        """Give up on steps before this one, and on those whose gradients were cleared unused."""
        for wait in self.waits:
            if wait.step.at.step < oldest_step or _was_cleared(wait):
                self._give_up(wait)
        self._release_finished()

    def remove(self) -> None:
        """Stop listening."""
        self._listen(False)

    def _before_backward(self, roots: object) -> None:
        self.review(0)

    def _after_backward(self, error: BaseException | None) -> None:
        for wait in self.waits if error is None else ():
            for keep, parameter in wait.for_backward.values():
                if parameter.grad is not None:
                    self._recorder.save(wait.step, keep, parameter.grad)
            wait.for_backward.clear()
            if not wait.saw_update:
                gradients = ((key, p.grad) for key, (_, p) in wait.for_update.items())
                wait.pending = {key: (g, g._version) for key, g in gradients if g is not None}
        self._release_finished()

    def _give_up(self, wait: _Wait) -> None:
        if wait.pending:
            _mark(wait.step, NOT_APPLIED)
        for key, (gradient, version) in wait.pending.items():
            if not _was_zeroed(gradient, version):
                self._recorder.save(wait.step, wait.for_update[key][0], gradient)
        wait.pending, wait.for_update, wait.for_backward = {}, {}, {}

    def _release_finished(self) -> None:
        for wait in self.waits:
            wait.step.held = bool(wait.for_update or wait.for_backward)
        self.waits = [wait for wait in self.waits if wait.step.held]
        if not self.waits:
            self._listen(False)
        self._recorder.publish_ready()

    def _listen(self, on: bool) -> None:
        self._updates.watch_scaler(self, on)
        self._backward.switch(on)


def _unscaled(gradient: Tensor, scale: object) -> object:
    if not isinstance(scale, Tensor) or (own := sharding.if_local(gradient)) is None:
        return gradient
    value = own / scale.to(own.device)
    return value if own is gradient else sharding.block_of(gradient)._replace(value=value)


def _was_zeroed(gradient: Tensor, version: int) -> bool:
    if gradient._version == version or gradient.is_sparse or device.is_capturing():
        return False
    own = sharding.if_local(gradient)
    return own is not None and not own.any()


def _was_cleared(wait: _Wait) -> bool:
    """Whether all are gone. One model's may be cleared while another's wait for their update."""
    return bool(wait.pending) and all(
        wait.for_update[key][1].grad is None or _was_zeroed(gradient, version)
        for key, (gradient, version) in wait.pending.items()
    )


def _mark(step: OpenStep, mark: str) -> None:
    if mark not in step.marks:
        step.marks.append(mark)
