"""The hook behind `watch`: it makes steps of the job's events.

A training step is one optimizer update. It begins with the first call with gradients, or the first
backward pass, after the previous update. Calls without gradients are a phase of the coming step,
unless a loss is computed from them in evaluation mode, which makes an EVAL step.
"""

from __future__ import annotations

import threading
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from smdebug_lite.capture.closing import despite_ctrl_c
from smdebug_lite.capture.flight.watching import Watching
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.pytorch import compiled, device
from smdebug_lite.pytorch.attach import Lifted, contained
from smdebug_lite.pytorch.backward import BackwardWatch
from smdebug_lite.pytorch.collection import Collection
from smdebug_lite.pytorch.hook import Hook
from smdebug_lite.pytorch.internals import in_reentrant_checkpoint
from smdebug_lite.pytorch.models import OUTPUT
from smdebug_lite.pytorch.profiling_waits import Waits
from smdebug_lite.pytorch.watching import clock
from smdebug_lite.pytorch.watching.entries import BYSTANDER, Entries, Entry
from smdebug_lite.pytorch.watching.evaluation import LossListener
from smdebug_lite.pytorch.watching.measuring import Measuring
from smdebug_lite.pytorch.watching.record import StepRecord
from smdebug_lite.pytorch.watching.surroundings import LoaderTimer, ScaledLoss

_LOSS_PREFIX = f"loss{OUTPUT}"
_PASSES_WITHOUT_UPDATE = 1000


class Watcher(Watching, Hook):
    """A Hook that also records vitals and looks into anomalies. See `smdebug_lite.watch`."""

    _search = "if quick"
    _no_step_advice = (
        "A step is an update by a torch.optim optimizer, outside any compiled function. For any "
        "other kind, call hook.mark_step() where each step begins."
    )

    @guarded_for_user
    def register_module(self, module: nn.Module) -> None:
        if self._is_active():
            self._take_census()  # Its one search is bounded, and is a part of the start.
        start = perf_counter()
        # Within DDP's wrapper no collective is called, so a step can be run again there.
        super().register_module(
            compiled.replica(module) if isinstance(module, nn.Module) else module
        )
        if self._flight and not self._parts:
            self._set_up()
        if self._parts:
            self._entries.add(self._calls, self._models)
        self._charge(perf_counter() - start)

    register_hook = register_module

    @guarded_for_user
    def set_mode(self, mode: ModeKeys) -> None:
        """Watching finds the mode by itself. In EVAL or PREDICT, each call is a step."""
        super().set_mode(mode)
        self._told = self.mode

    @guarded_for_user
    def mark_step(self) -> None:
        if torch.compiler.is_compiling() or not self._parts:
            super().mark_step()
        else:
            self._marked = True
            contained(self._on_mark, self._faults)()

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._parts: list[Any] = []
        self._told = ModeKeys.GLOBAL
        self._marked = self._afresh = self._updating = False
        self._open_call: tuple[Entry, bool] | None = None
        self._lifted: list[Lifted] = []
        super()._start(resume, max_buffer_bytes)
        self._pace.marked, self._phases = True, None

    def _set_up(self) -> None:
        assert self._flight
        faults = self._faults
        self._clock = clock.PhaseClock(self._flight, self._profiler)
        self._measuring = Measuring(
            self._flight, self._clock, self._models, self._open_current, faults
        )
        self._anomalies = self._measuring.anomalies
        self._entries = Entries(self._enter, self._leave, faults)
        self._evaluation = LossListener(contained(self._on_evaluation_loss, faults), faults)
        with ExitStack() as undoing:  # If one of them fails, none stays in place.

            def part(made: Any) -> Any:
                undoing.callback(made.remove)
                parts.append(made)
                return made

            parts: list[Any] = [self._entries, self._measuring]
            self._scaled, self._loader = (
                part(ScaledLoss(faults)),
                part(LoaderTimer(self._clock, faults)),
            )
            part(BackwardWatch(self._backward_begins, self._backward_ended, faults)).switch(True)
            part(register_optimizer_step_post_hook(contained(self._update_ended, faults)))
            self._waits = part(Waits(self._profiler, faults, self._clock))
            self._updates.watch_scaler(self, True)
            undoing.pop_all()
        self._parts = parts

    def _detach(self) -> None:
        try:
            if self._parts:
                despite_ctrl_c(self._end_steps)
        finally:
            super()._detach()

    def _end_steps(self) -> None:
        self._evaluation.stop()
        record = self._measuring.record
        if record and self._marked and record.times is None:
            self._measuring.update_ended(record)
        if record and record.times is not None:
            self._measuring.end()
        self._measuring.finish()

    def _hand_over_owed(self) -> None:
        super()._hand_over_owed()
        if self._parts:
            if (record := self._measuring.record) and record.times is not None:
                self._measuring.end()
            self._measuring.write(wait=True)

    def _take_off(self) -> None:
        if self._parts:
            self._evaluation.stop()
            self._updates.watch_scaler(self, False)
            while self._parts:
                self._parts.pop().remove()
            self._anomalies.let_go()
            del self._measuring, self._anomalies
        super()._take_off()

    def _can_afford_model(self) -> bool:
        """Whether to look for a further model. A script may make one for every few steps."""
        if not self._flight or self._flight.budget.can_afford():
            return True
        self._faults.notice(
            "many models",
            "The script makes more models than overhead_budget can pay for. Some of them get no "
            "vitals.",
        )
        return False

    def _charge(self, seconds: float) -> None:
        """Pay for taking a model in, which no phase of the job must be blamed for."""
        if self._flight and self._parts:
            self._flight.budget.charge(seconds)
            self._clock.set_aside(seconds)

    def _on_model_change(self, parent: nn.Module, name: str, child: Any) -> None:
        super()._on_model_change(parent, name, child)
        if self._parts and isinstance(parent, nn.DataParallel):
            self._entries.adopt_parallel(parent, child)

    # Steps.

    def _is_mine(self) -> bool:
        """False for a replay's events, and while a CUDA graph is captured: we would break it."""
        if not self._parts or self._anomalies.busy:
            return False
        return not device.is_capturing()

    def _training_step(self, see_activations: bool = False) -> StepRecord:
        """The open step, or a new one if the last has had its update."""
        record = self._measuring.record
        if record is None or (record.times is not None and not self._marked):
            record = self._new_training_step(see_activations)
        return record

    def _new_training_step(self, see_activations: bool) -> StepRecord:
        self._measuring.end()
        self._evaluation.stop(training_resumes=True)
        self._loader.thread = threading.get_ident()
        self._afresh = self._updating = False
        self._begin_in(ModeKeys.TRAIN)
        at = self._counter.at
        assert at
        return self._measuring.begin(at, self._counter.time_us, see_activations)

    def _begin_in(self, mode: ModeKeys) -> None:
        self.mode = mode
        if self._module_requests != Collection.requests or self._counter.at is None:
            self._prepare_collections()
        start = perf_counter()
        self._begin(True)
        if self._selection and self._selection.is_empty() and self._flight:
            self._flight.budget.charge(perf_counter() - start)  # All names were tried for nothing.

    def _may_evaluate(self) -> bool:
        """No training step is half done."""
        record = self._measuring.record
        if record is not None and record.times is not None and not self._marked:
            self._measuring.end()
        return self._measuring.record is None

    def _on_mark(self) -> None:
        if not self._is_mine():
            return
        self._clock.pause()
        self._adopt_compiled_in_place()
        if record := self._measuring.record:
            self._measuring.update_ended(record)
        self._new_training_step(see_activations=not self._entries.saw_graph)
        self._clock.resume(clock.GAP)

    # The job's events.

    def _on_call(self, label: str, args: Any, kwargs: Any, in_graph: bool) -> bool:
        if not self._parts:
            return False
        self._enter(self._entries.called(label, in_graph), args, kwargs)
        return True

    def _on_return(self, label: str, output: Any) -> None:
        if self._parts:
            self._leave(self._entries.models[label], None, None, output)

    def _enter(self, entry: Entry, args: Any, kwargs: Any) -> None:
        if not self._is_mine() or (self._open_call and _is_within(self._open_call[0], entry)):
            return
        trains = torch.is_grad_enabled() or in_reentrant_checkpoint()
        if not trains and threading.get_ident() != self._loader.thread:
            return  # A thread that serves or acts alongside training.
        if not trains and isinstance(layer := entry.module(), nn.TransformerEncoderLayer):
            # Any hook keeps it off its fused path, which rounds differently.
            self._lifted.append(Lifted([layer]))
            return
        while trains and self._lifted:
            self._lifted.pop().put_back()
        if self._evaluation.listening:
            self._evaluation.stop()
        self._clock.pause(clock.DATA)
        self._open_call = entry, trains
        saves = False
        if entry.kind != BYSTANDER and trains:
            record = self._training_step(not entry.in_graph)
            self._measuring.keep_call(record, entry.name, entry.module, args, kwargs)
            saves = True
        elif entry.kind != BYSTANDER and self._told in (ModeKeys.EVAL, ModeKeys.PREDICT):
            saves = self._may_evaluate()
            if saves:
                self._begin_in(self._told)
        if self._selection and self._activations:
            if saves and entry.label:
                self._save_call(entry.label, args, kwargs, entry.in_graph)
            elif not saves:
                self._activations.untap()
        self._clock.resume(clock.FORWARD if trains else clock.INFERENCE)

    def _leave(self, entry: Entry, args: Any, kwargs: Any, output: Any) -> None:
        if self._open_call is None or self._open_call[0] is not entry or not self._is_mine():
            return
        trains, self._open_call = self._open_call[1], None
        if output is None and self._flight:
            self._flight.note_current_error()
        self._clock.pause()
        if trains:
            self._clock.add_span("Forward", entry.name)
        if entry.label:
            if self._left_graph:
                super()._on_return(entry.label, output)
            if self._measuring.probing:
                self._measuring.stop_probing()
        self._clock.resume(clock.OTHER)
        module = None if trains or entry.kind == BYSTANDER else entry.module()
        if module is not None and output is not None and not module.training:
            self._evaluation.listen(output)

    def _on_evaluation_loss(self, loss: Tensor) -> None:
        if not self._is_mine():
            return
        told = self._told in (ModeKeys.EVAL, ModeKeys.PREDICT)
        if self._may_evaluate() and not told:
            self._begin_in(ModeKeys.EVAL)
        if self.mode is not ModeKeys.TRAIN:
            self._on_value(_LOSS_PREFIX, [loss])
        self._measuring.add_evaluation(self.step, loss)

    def _backward_begins(self, roots: tuple[Any, ...]) -> None:
        if not self._is_mine():
            return
        self._open_call = None
        while self._lifted:
            self._lifted.pop().put_back()
        self._clock.pause()
        record, (scale, unscaled), loss = self._training_step(), self._scaled.take(), None
        if len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1:
            loss = roots[0] if unscaled is None else unscaled
            if self._selection:
                self._on_value(_LOSS_PREFIX, [loss.detach().reshape(())])
        afresh, self._afresh = self._afresh, False
        # A closure's further evaluations belong to the same update, and add nothing to its loss.
        if not self._updating:
            self._measuring.backward_begins(record, loss, scale, afresh)
        if record.passes == _PASSES_WITHOUT_UPDATE and self._flight and not self._flight.steps_seen:
            self._faults.notice("no step", f"No training step is seen. {self._no_step_advice}")
        self._waits.backward_begins(roots)
        self._clock.resume(clock.BACKWARD)

    def _backward_ended(self, error: BaseException | None) -> None:
        if not self._is_mine() or not (record := self._measuring.record):
            return
        self._waits.backward_ended(error is not None)
        if error and self._flight:
            self._flight.note_error(error)
            return
        self._clock.pause()
        self._clock.add_span("Backward", self._entries.last_name)
        if not self._updating:
            self._measuring.backward_ended(record)
        self._clock.resume(clock.OPTIMIZER if self._updating else clock.GAP_IN_STEP)

    def _on_update(self, optimizer: Optimizer, skipped: bool) -> None:
        if not self._is_mine():
            return
        inventory, record = self._measuring.inventory, self._measuring.record
        self._clock.pause()
        if record is None:
            inventory.update()
        holder = inventory.holder(optimizer)
        is_new = holder.number is None
        # An optimizer that holds none of the model counts if no other does: that is a fault too.
        if not holder.places and (inventory.held_by_any() or not (record and record.passes)):
            self._afresh = True
        elif record := self._step_of_update(record, optimizer):
            self._updating = True
            record.updated_by.add(id(optimizer))
            self._measuring.update_begins(record, optimizer, holder, skipped)
        if self._gradients and (is_new or self._gradients.waits):
            self._gradients.on_update(optimizer, skipped)
        self._clock.resume(clock.OPTIMIZER)
        if skipped:
            self._update_ended(optimizer, None, None)
        if record and record.examined and (stopped := self._own_stop()):
            self._update_ended(optimizer, None, None)
            self.close()
            raise stopped

    def _step_of_update(self, record: StepRecord | None, optimizer: Optimizer) -> StepRecord | None:
        repeated = record is None or (
            record.times is not None and id(optimizer) in record.updated_by
        )
        if not repeated or (self._marked and record):
            return record
        # No backward pass was seen: the script sets gradients itself, or steps for nothing.
        has_gradients = any(p.grad is not None for p in self._measuring.inventory.parameters())
        return self._new_training_step(False) if has_gradients else None

    def _update_ended(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_mine():
            return
        self._clock.pause()
        record = self._measuring.record
        if record and self._updating and id(optimizer) in record.updated_by:
            self._updating = False
            self._clock.add_span("Optimizer", type(optimizer).__name__)
            self._measuring.update_ended(record)
        self._clock.resume(clock.GAP)


def _is_within(outer: Entry, entry: Entry) -> bool:
    """Whether a call is a mere part of the open one."""
    # If it is the same one, Ctrl-C has kept us from seeing it return.
    return outer is not entry and (outer.kind != BYSTANDER or entry.kind == BYSTANDER)
