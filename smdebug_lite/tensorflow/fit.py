"""Following `fit`, `evaluate` and `predict`.

A step begins in `on_*_batch_begin`, which Keras always calls on the training thread. That call
also puts `_call` in place of the model's step function, for one call. So all is saved right after
the step and on its thread, also where Keras hands `on_*_batch_end` to a thread pool; and `_call`
puts the model's function back before it does anything that could raise.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.tensorflow import batch_loss, functions, internals, values
from smdebug_lite.tensorflow.collection import Collection
from smdebug_lite.tensorflow.executions import Execution, Piece, is_end_of_data, join_predictions
from smdebug_lite.tensorflow.functions import StepFunctions
from smdebug_lite.tensorflow.patches import Patches
from smdebug_lite.tensorflow.steps import TentativeSteps
from smdebug_lite.tensorflow.taps import BATCH_LOSS, Caught, Taps, may_want

_BACKENDS = ("tensorflow", "torch")
_MODES = {"train": ModeKeys.TRAIN, "test": ModeKeys.EVAL, "predict": ModeKeys.PREDICT}


class FitHook(TentativeSteps):
    """What the callback does for each batch and epoch."""

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._functions: dict[str, StepFunctions] = {}
        self._running: StepFunctions | None = None
        self._slot: tuple[dict[str, Any], str] = ({}, "")  # Where Keras looks for its function.
        self._stand_in = self._call
        self._armed = self._in_call = False
        self._usual: Any = None  # Keras' function, once idle steps can take the short way.
        self._guard = Patches()
        self._batch = 0
        self._logs: Any = None  # Of the latest step.
        self._thread = 0
        super()._start(resume, max_buffer_bytes)

    def _begin_loop(self, model: Any, verb: str, known_length: bool) -> None:
        self._end_loop()
        self.mode = _MODES[verb]
        if not self._is_recording() and self._profiler is None:
            return
        if not values.is_keras_2(model) and keras.backend.backend() not in _BACKENDS:
            message = "Nothing is recorded: set KERAS_BACKEND to tensorflow or torch."
            return self._faults.notice("backend", message)
        self._fitted, self._thread, self._logs = model, threading.get_ident(), None
        self._data_may_end = not known_length
        self._forget_names()
        if self._recorder is None:
            return
        self._guard_batch_begin(verb)
        try:
            self._slot = vars(model), f"{verb}_function"
            if values.is_keras_2(model) and verb == "test":
                self._slot = internals.keras_2_test_function_slot()
            self._running = self._functions_for(model, verb)
        except Exception as error:
            self._faults.notice(
                f"loop {verb}", f"Only weights and logs are saved from {verb} steps: {error}."
            )

    def _guard_batch_begin(self, verb: str) -> None:
        """If a later callback raises as a batch begins, the model gets its function back."""
        callbacks = internals.calling_callback_list(self)
        if callbacks is None:
            return
        begin = getattr(callbacks, f"on_{verb}_batch_begin")

        def guarded(batch: int, logs: Any = None) -> None:
            try:
                begin(batch, logs)
            except BaseException:
                self._end_batches()
                raise

        self._guard.set(callbacks, f"on_{verb}_batch_begin", guarded)

    def _functions_for(self, model: Any, verb: str) -> StepFunctions:
        original, known = self._slot[0][self._slot[1]], self._functions.get(verb)
        if known is None or known.original is not original or known.model is not model:
            known = functions.for_model(model, verb, original, self._tapping, self._faults)
            self._functions[verb] = known
        return known

    def _end_batches(self) -> None:
        if self._armed:  # Keras announced a step and ran none.
            self._disarm()
            self._take_step_back()
        self._confirm_step()

    def _end_loop(self) -> None:
        self._end_batches()
        self._guard.remove()
        self._usual = None
        if self._fitted is not None:
            self._forget_names()
        self._running = self._fitted = None
        if self._profiler:
            self._profiler.rest()

    def _begin_batch(self, batch: int) -> None:
        holder, key = self._slot
        # After a step that saved nothing. Each call costs here, with the processor's caches cold.
        if (
            self._usual is not None
            and self._current is None
            and holder[key] is self._usual
            and self._requests == Collection.requests
        ):
            self._batch = batch
            BaseHook._begin_step(self)
            holder[key], self._armed = self._stand_in, True
            return
        if self._fitted is None:
            return
        if self._armed:
            self._end_batches()
        self._batch = batch
        self._begin_tentative_step(self._data_may_end)
        if (running := self._running) is not None:
            holder, key = self._slot
            if holder[key] is not running.original:  # A callback has compiled the model anew.
                self._usual = None
                if holder[key] is None:
                    return
                self._running = self._functions_for(running.model, running.verb)
            holder[key], self._armed = self._stand_in, True

    def _end_batch(self, logs: Any) -> None:
        """Add what other callbacks have logged; and save the step if `_call` could not."""
        if threading.get_ident() != self._thread or self._fitted is None:
            return
        if self._running is None:
            self._logs = logs
            if step := self._current:
                self._save_variables(step)
            self._finish_step()
        if self._current and self.mode is not ModeKeys.PREDICT:
            self._save_logs(logs)

    def _disarm(self) -> None:
        holder, key = self._slot
        self._armed = False
        if holder.get(key) is self._stand_in and self._running:
            holder[key] = self._running.original

    def _call(self, data: Any) -> Any:
        running = self._running
        assert running is not None
        if self._usual is None or self._current is not None or not self._armed:
            return self._call_in_full(running, data)
        holder, key = self._slot
        holder[key], self._armed, self._in_call = self._usual, False, True
        try:
            self._logs = running.plain(data)
        except BaseException as error:
            if is_end_of_data(error):
                self._take_step_back()
            raise
        finally:
            self._in_call = False
            if self._previous is not None or (self._profiler and self._profiler.enabled):
                self._finish_step()
        if self._faults.strict:
            self._faults.raise_if_strict()
        return self._logs

    def _call_in_full(self, running: StepFunctions, data: Any) -> Any:
        if not self._armed:  # Another hook has our place, and runs an execution in parts.
            self._batch += 1
            self._begin_tentative_step(True)
        self._disarm()
        self._in_call = True
        try:
            if running.several:
                result = self._run_several(running, running.execution(data))
            elif self._current is None and running.ready:
                result = running.plain(data)
            else:
                result = self._run(running, running.execution(data).take(1))
        except BaseException as error:
            if is_end_of_data(error) and not running.several:
                self._take_step_back()
            self._finish_step()
            raise
        finally:
            self._in_call = False
        self._logs = result
        self._finish_step()
        if not running.several:
            self._usual = running.original
        self._faults.raise_if_strict()
        return result

    def _run_several(self, running: StepFunctions, execution: Execution) -> Any:
        """Run the steps that are due alone, and those between them together."""
        results: list[Any] = []
        first_batch, done = self._batch, 0
        while done < execution.size:
            if done:
                self._batch = first_batch + done
                self._begin_tentative_step(True)
            alone = self._current is not None or not running.ready
            limit = 1 if alone else 1 + self._steps_until_due(execution.size - done - 1)
            try:
                piece = execution.take(limit)
                results.append(self._run(running, piece) if alone else piece(running.plain))
            except Exception as error:
                if not is_end_of_data(error):
                    raise
                if execution.done == done:
                    self._take_step_back()
                self._skip_steps(execution.done - done - 1)
                if results and isinstance(error, StopIteration):
                    break
                raise
            ran = execution.done - done
            self._batch += ran - 1
            self._skip_steps(ran - 1)
            self._finish_step()
            if limit == execution.size:
                break
            done += ran
        return join_predictions(results) if running.verb == "predict" else results[-1]

    def _run(self, running: StepFunctions, piece: Piece) -> Any:
        """Run one step, and save what is due."""
        running.prepare(piece, self._planner.plan_for_any_step(self.mode), self._optimizers)
        step, model = self._current, running.model
        if step is None:
            return piece(running.plain)
        self._save_rates(step)
        self._save_all(running.rehearse(piece, step.plan))
        built = model.built
        caught: Caught = {}
        if running.should_tap(step.plan):
            result, caught = running.run_tapped(piece, step.plan)
        elif self._can_read_batch_loss(running, step):
            result, loss = batch_loss.run(model, lambda: piece(running.plain))
            caught = {} if loss is None else {(BATCH_LOSS, Keys.METRICS): loss}
        else:
            result = piece(running.plain)
        running.report_failure(step.plan)
        if running.can_tap:
            self._check_gradients(step.plan, caught)
        if not built:
            self._forget_names()
        self._save_variables(step)
        self._save_all(caught)
        self._save("batch", Keys.METRICS, np.int64(self._batch))
        if running.verb != "predict":
            self._save_logs(result)
        return result

    @staticmethod
    def _can_read_batch_loss(running: StepFunctions, step: OpenStep) -> bool:
        if running.verb == "predict" or running.replicated:
            return False
        wanted = step.plan.member(BATCH_LOSS, Keys.METRICS) is not None
        return wanted and batch_loss.is_stock(running.model, running.verb)

    @contextlib.contextmanager
    def _tapping(self, plan: Plan, batch: Any, layers: bool = True) -> Iterator[Taps]:
        model = self._fitted
        try:
            with self._new_taps(plan) as taps:
                with self._contained("the tensors inside a step"):
                    if may_want(plan):
                        taps.watch_layers(model, predictions=batch is not None, layers=layers)
                    if batch is not None:
                        self._watch_step(taps, batch)
                built = model.built
                yield taps
        finally:
            self._taps = None
        if not built or values.traced_graph() is not None:
            self._names = None  # The step may have built layers.

    def _watch_step(self, taps: Taps, batch: Any) -> None:
        if may_want(taps.plan):
            taps.note_batch(batch)
        if self.mode is ModeKeys.TRAIN and may_want(taps.plan, (Keys.GRADIENTS,)):
            for optimizer in self._optimizers():
                taps.watch_optimizer(optimizer)
        if self.mode is not ModeKeys.PREDICT:
            taps.watch_loss(self._fitted)

    def _check_gradients(self, plan: Plan, caught: Caught) -> None:
        due = any(wish.name == Keys.GRADIENTS for wish in plan.wishes)
        if due and not any(kind == Keys.GRADIENTS for _, kind in caught):
            self._faults.notice(
                "no gradients",
                "No gradients were seen in train_step. If it uses an optimizer that is not an "
                "attribute of the model, pass that to hook.wrap_optimizer.",
            )

    def _save_logs(self, logs: Any, due_or_not: bool = False) -> dict[str, Any]:
        plan = self._planner.plan_for_any_step(self.mode) if due_or_not else None
        flat = dict(_flat(logs))
        for name, value in flat.items():
            is_loss = name in ("loss", "val_loss")
            collection = Keys.LOSSES if is_loss else Keys.METRICS
            if plan is None:
                self._save(name, collection, value)
            elif (keep := plan.member(name, collection)) and (step := self._open_current()):
                self._hand_over(step, keep, value)
        return flat

    def _detach(self) -> None:
        try:
            self._end_loop()
        finally:
            self._functions, self._slot, self._logs = {}, ({}, ""), None
            super()._detach()


def _flat(logs: Any) -> Iterator[tuple[str, Any]]:
    """As Keras shows them: a metric that returns a dict counts by that dict's keys."""
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None:
            yield str(name), value
