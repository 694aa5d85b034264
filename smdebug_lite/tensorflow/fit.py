"""Following `fit`, `evaluate` and `predict`.

A step begins in `on_*_batch_begin`, which Keras always calls on the training thread. That call
also puts `_call` in place of the model's step function, for one call. So all is saved right after
the step and on its thread, also where Keras hands `on_*_batch_end` to a thread pool; and `_call`
puts the model's function back before it does anything that could raise.

What runs around the job's own step does nothing but pass it on. All else is `attempt`ed.
"""

from __future__ import annotations

import threading
from typing import Any

import keras

from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.tensorflow import internals, values
from smdebug_lite.tensorflow.collection import Collection
from smdebug_lite.tensorflow.executions import is_end_of_data
from smdebug_lite.tensorflow.functions import StepFunctions
from smdebug_lite.tensorflow.graph_functions import for_model
from smdebug_lite.tensorflow.patches import Patches
from smdebug_lite.tensorflow.running import RunningSteps

_BACKENDS = ("tensorflow", "torch")
_MODES = {"train": ModeKeys.TRAIN, "test": ModeKeys.EVAL, "predict": ModeKeys.PREDICT}


class FitHook(RunningSteps):
    """What the callback does for each batch and epoch."""

    # After a step that saved nothing, when the hook's own additions have nothing to do.
    _begin_idle_step = BaseHook._begin_step

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._functions: dict[str, StepFunctions] = {}
        self._running: StepFunctions | None = None
        self._slot: tuple[dict[str, Any], str] = ({}, "")  # Where Keras looks for its function.
        self._stand_in = self._call
        self._armed = self._in_call = False
        self._usual: Any = None  # Keras' function, once idle steps can take the short way.
        self._guard = Patches()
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
                self._faults.attempt(self._end_batches)
                raise

        self._guard.set(callbacks, f"on_{verb}_batch_begin", guarded)

    def _functions_for(self, model: Any, verb: str) -> StepFunctions:
        original, known = self._slot[0][self._slot[1]], self._functions.get(verb)
        if known is None or known.original is not original or known.model is not model:
            known = for_model(model, verb, original, self._tapping, self._faults)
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
            self._begin_idle_step()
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
                self._faults.attempt(self._take_step_back)
            raise
        finally:
            self._in_call = False
            if self._previous is not None or (self._profiler and self._profiler.enabled):
                self._faults.attempt(self._finish_step)
        if self._faults.strict:
            self._faults.raise_if_strict()
        return self._logs

    def _call_in_full(self, running: StepFunctions, data: Any) -> Any:
        attempt = self._faults.attempt
        if not self._armed:  # Another hook has our place, and runs an execution in parts.
            self._batch += 1
            attempt(self._begin_tentative_step, True)
        self._disarm()
        self._in_call = True
        try:
            is_idle = self._current is None and running.ready and not running.several
            execution = None if is_idle else attempt(running.execution, data)
            if execution is None:
                result = running.plain(data)
            elif not running.several:
                result = self._run(running, execution.take(1))
            elif running.across_workers:
                result = self._run_whole(running, execution)
            else:
                result = self._run_several(running, execution)
        except BaseException as error:
            if is_end_of_data(error) and not running.several:
                attempt(self._take_step_back)
            attempt(self._finish_step)
            raise
        finally:
            self._in_call = False
        self._logs = result
        attempt(self._finish_step)
        if not running.several:
            self._usual = running.original
        self._faults.raise_if_strict()
        return result

    def _detach(self) -> None:
        try:
            self._end_loop()
        finally:
            self._functions, self._slot, self._logs = {}, ({}, ""), None
            super()._detach()
