"""A watcher that is told by a trainer what it would otherwise have to guess."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from smdebug_lite.capture.stopping import TrainingStopped
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import SCALAR_PREFIX, StepId
from smdebug_lite.pytorch.attach import contained
from smdebug_lite.pytorch.watching import Watcher, clock
from smdebug_lite.pytorch.watching.entries import PART, Entry
from smdebug_lite.pytorch.watching.evaluation import is_loss


def _event(method: Callable[..., Any]) -> Callable[..., Any]:
    """A trainer's event. It is ignored by a hook that is idle or closed, and cannot fail."""

    @wraps(method)
    def event(hook: TrainerWatcher, *args: Any) -> Any:
        result = contained(method, hook._faults)(hook, *args) if hook._parts else None
        hook._faults.raise_if_strict()
        return result

    return event


class TrainerWatcher(Watcher):
    """Numbers its training steps as the trainer does."""

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._global_step: Callable[[], int] = int
        self._is_last_pass: Callable[[], bool] = bool
        self._latest: dict[ModeKeys, StepId] = {}
        self._heard_loss: Tensor | None = None
        self._surely_evaluates = self._batch_began = self._stops = False
        super()._start(resume, max_buffer_bytes)

    # What a callback tells and asks.

    @_event
    def follow(self, global_step: Callable[[], int], is_last_pass: Callable[[], bool]) -> None:
        """Training begins, or begins again.

        `global_step` gives the trainer's count of updates. `is_last_pass` says whether an update
        is sure to follow the running backward pass, so that gradients are seen before clipping.
        """
        assert self._flight
        self._measuring.remove()
        self._measuring.record = None  # What a failed start had half done.
        self._global_step, self._is_last_pass = global_step, is_last_pass
        self._counter.renumber(ModeKeys.TRAIN, global_step())
        self._flight.step = max(global_step() - 1, 0)

    @_event
    def end_update(self) -> None:
        """The trainer has counted an update, whether or not an optimizer was seen to make it."""
        record = self._measuring.record
        if record and (record.times is not None or record.at.mode_step < self._global_step()):
            self._clock.pause()
            if record.times is None:
                self._measuring.update_ended(record)
            self._measuring.end()
            self._clock.resume(clock.GAP)

    @_event
    def expect_training(self) -> None:
        """From now on, calls without gradients are a phase of training."""
        self._told, self._surely_evaluates = ModeKeys.GLOBAL, False

    @_event
    def expect_evaluation(self, surely: bool = False) -> None:
        """The coming calls make one EVAL step: those without gradients or, `surely`, all."""
        self._told, self._surely_evaluates = ModeKeys.EVAL, surely
        self._batch_began, self._heard_loss = False, None

    @_event
    def end_evaluation(self, returned: Any = None) -> None:
        """An evaluation batch is done. If it has `returned` no loss, the first one seen counts."""
        self._evaluation.stop()
        if self._may_evaluate():
            self._begin_in(ModeKeys.EVAL)
        loss = returned if is_loss(returned) else self._heard_loss
        if loss is not None:
            super()._on_evaluation_loss(loss.detach())
        self._heard_loss = None

    @_event
    def save_metrics(self, metrics: Iterable[tuple[str, Any]], mode: ModeKeys) -> None:
        """Save those that are numbers as scalars, at the latest step of this mode."""
        at = self._latest.get(mode) or self._counter.at or self._counter.upcoming(mode)
        for name, value in metrics:
            if self._recorder and (type(value) is float or self._is_one_number(value)):
                self._recorder.save_scalar(f"{SCALAR_PREFIX}{name}", value, at, now_us(), False)

    @_event
    def should_stop(self) -> bool:
        """Ask between two training steps. All workers get their first yes at the same one.

        For a fault this raises instead: a trainer that is told to stop goes on to save the model.
        """
        stopped = None if self._stops else super()._due_stop(ModeKeys.TRAIN)
        if stopped and stopped.code:
            self.close()
            raise stopped
        self._stops = self._stops or stopped is not None
        return self._stops

    # Where it differs from any watcher.

    def _take_off(self) -> None:
        self._global_step, self._is_last_pass = int, bool  # Lets go of the trainer.
        super()._take_off()

    def _due_stop(self, mode: ModeKeys) -> TrainingStopped | None:
        is_restart = self._counter.at is None  # Otherwise the callback asks.
        return super()._due_stop(mode) if is_restart else None

    def _begin_in(self, mode: ModeKeys) -> None:
        if mode is ModeKeys.TRAIN:
            # A trainer does not count the updates of an optimizer that is used behind its back.
            unused = self._counter.upcoming(mode).mode_step
            self._counter.renumber(mode, max(unused, self._global_step()))
            self._latest.pop(ModeKeys.EVAL, None)
        elif self._batch_began:
            return
        self._batch_began = mode is not ModeKeys.TRAIN
        super()._begin_in(mode)
        assert self._counter.at
        self._latest[mode] = self._counter.at

    def _enter(self, entry: Entry, args: Any, kwargs: Any) -> None:
        if self._surely_evaluates:
            with torch.no_grad():
                super()._enter(entry, args, kwargs)
        else:
            super()._enter(entry, args, kwargs)
        if self._selection and entry.kind == PART:
            self._save_part(entry, args, kwargs)

    def _save_part(self, entry: Entry, args: Any, kwargs: Any) -> None:
        """A LightningModule is seldom called itself, so its parts' calls are the ones to save."""
        call, activations, selection = self._open_call, self._activations, self._selection
        if not (call and call[0] is entry and activations and selection) or entry.in_graph:
            return
        if call[1] or self._batch_began:
            # Hooks that are added now come too late for this part's own inputs.
            activations.untap()
            activations.save_inputs(entry.name, args, kwargs)
            for label in selection.taps:
                activations.tap(label, False)

    def _backward_begins(self, roots: tuple[Any, ...]) -> None:
        if not self._surely_evaluates:
            super()._backward_begins(roots)
            if self._is_last_pass():
                self._measuring.expect_no_more_passes()

    def _on_evaluation_loss(self, loss: Tensor) -> None:
        if self._told is ModeKeys.EVAL and self._heard_loss is None:
            self._heard_loss = loss
