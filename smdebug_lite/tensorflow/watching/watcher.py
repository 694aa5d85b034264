"""The hook behind `watch` for Keras. Each batch of `fit` is a step."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from smdebug_lite.capture.flight.watching import Watching
from smdebug_lite.core.faults import guarded, guarded_for_user
from smdebug_lite.exceptions import SMDebugTypeError
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.executions import Execution, Piece
from smdebug_lite.tensorflow.functions import StepFunctions
from smdebug_lite.tensorflow.keras import KerasHook, Logs
from smdebug_lite.tensorflow.watching import attaching
from smdebug_lite.tensorflow.watching.measuring import Measuring
from smdebug_lite.tensorflow.watching.stepping import WatchedStep


class KerasWatcher(Watching, KerasHook):
    """A KerasHook that also records vitals and looks into anomalies. See `smdebug_lite.watch`."""

    _no_step_advice = (
        "A step is a batch of model.fit. For vitals of a GradientTape loop, make its step the "
        "model's train_step and call fit. To save its tensors only, use hook.wrap_tape."
    )

    @guarded_for_user
    def watch_model(self, model: Any) -> None:
        """Record this model's calls of `fit` and `evaluate`, with no callback passed."""
        if not values.is_a(model, "Model"):
            raise SMDebugTypeError(f"watch_model takes a Keras model, not {model!r:.80}.")
        if self._flight:
            attaching.attach(model, self)

    @guarded
    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        if self._measuring:
            self._measuring.clock.start()

    @guarded
    def on_train_end(self, logs: Logs = None) -> None:
        super().on_train_end(logs)
        if self._measuring:
            self._measuring.clock.rest()

    @guarded
    def on_test_end(self, logs: Logs = None) -> None:
        super().on_test_end(logs)
        if self._measuring and not self._in_epoch:
            self._measuring.clock.rest()

    def close(self) -> None:
        self._recall_phase(getattr(sys, "last_value", None))
        super().close()

    def __exit__(self, *exception: Any) -> None:
        self._recall_phase(exception[1])
        super().__exit__(*exception)

    @guarded
    def _recall_phase(self, error: BaseException | None) -> None:
        """Only now is it known that the script did not catch the error."""
        if self._flight and id(error) == self._failed_in[0]:
            self._flight.phase = self._failed_in[1]

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._measuring: Measuring | None = None
        self._watched: WatchedStep | None = None
        # What we know of a step function is kept on it, and so is freed with its model.
        self._holders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._key = f"smdebug_lite_{id(self)}"
        self._joined, self._joined_by, self._was_ready = 0, 0, False
        self._failed_in = 0, ""  # The exception that last ended a call, and the phase then.
        super()._start(resume, max_buffer_bytes)
        if self._flight:
            self._measuring = Measuring(self._flight, self._open_current, self._faults)

    def _begin_idle_step(self) -> Any:
        return self._begin_step()  # The listener hears of every step.

    def _can_join(self) -> bool:
        """False on a thread that evaluates while another trains."""
        return not self._joined or self._joined_by == threading.get_ident()

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        """Around a call of a watched model, which another's callback may make within its own."""
        outer = self.model, self.params
        self._joined += 1
        self._joined_by = threading.get_ident()
        try:
            yield
        except BaseException as error:
            if self._flight:
                self._flight.note_error(error)
                self._failed_in = id(error), self._flight.phase
            raise
        finally:
            self._joined -= 1
            self.set_model(outer[0] if self._joined else None)
            self.set_params(outer[1])
            if not self._joined:
                self._in_epoch = False
                self._end_loop()
                self._functions, self._slot, self._watched = {}, ({}, ""), None
                if self._measuring:
                    self._measuring.let_go()

    def _functions_for(self, model: Any, verb: str) -> StepFunctions:
        self._watched = None
        if verb == "predict" or self._measuring is None:
            return super()._functions_for(model, verb)
        original = self._slot[0][self._slot[1]]
        holder = getattr(original, "__func__", original)
        watched = vars(holder).get(self._key)
        if watched is None or watched.model is not model:
            watched = WatchedStep(model, verb, original, self._wrapped, self._tapping, self._faults)
            vars(holder)[self._key] = watched
            self._holders.add(holder)
        self._watched = watched
        return watched.functions

    def _call(self, data: Any) -> Any:
        watched, measuring, at = self._watched, self._measuring, self._counter.at
        if watched is None or measuring is None or at is None or not self._armed:
            return super()._call(data)
        attempt = self._faults.attempt
        if attempt(measuring.will_fetch, watched, at.mode_step, data):
            try:
                data = [next(data)]
            except BaseException as error:
                if isinstance(error, StopIteration):
                    attempt(measuring.no_batch_came)
                self._disarm()
                attempt(self._take_step_back)
                raise
        attempt(measuring.fetched, watched, data)
        if not watched.begun:
            attempt(self._begin_watching, watched, data)
        running, time_us = watched.functions, self._counter.time_us
        idle = self._current is None and running.ready and not running.several
        was_ready, exact = running.ready, False
        try:
            exact = measuring.before(watched, at.mode_step, idle)
        except Exception as error:
            self._faults.report("steps without vitals", "Cannot measure a step", error)
        if measuring.samples:  # Then the step goes through `_run`, by itself.
            running.ready, self._usual = False, None
        self._was_ready = was_ready
        try:
            if exact and watched.outside:
                call = super()._call
                logs = self._logs = watched.outside.run(partial(call, data), self._faults)
            else:
                logs = super()._call(data)
        except BaseException:
            running.ready = running.ready or was_ready
            if running.several and self._counter.at and self._counter.at.step >= at.step:
                self._record(watched, at, time_us)  # Keras 2 ends an epoch so, after some steps.
            raise
        self._record(watched, at, time_us)
        if stopped := attempt(self._own_stop):
            self.close()
            raise stopped
        if self._faults.strict:
            self._faults.raise_if_strict()
        return logs

    def _begin_watching(self, watched: WatchedStep, data: Any) -> None:
        watched.begin(data)
        self._running = watched.functions
        self._forget_names()

    def _record(self, watched: WatchedStep, at: Any, time_us: int) -> None:
        try:
            if self._measuring:
                self._measuring.after(watched, at, time_us, self.step - at.step + 1)
        except Exception as error:
            self._faults.report("steps without vitals", "Cannot measure a step", error)

    def _run(self, running: StepFunctions, piece: Piece) -> Any:
        if self._measuring:
            self._measuring.ran_alone = True
        with self._faults.shielding(self._sampling, running, piece):
            return super()._run(running, piece)

    def _run_whole(self, running: StepFunctions, execution: Execution) -> Any:
        with self._faults.shielding(self._sampling, running, None):
            return super()._run_whole(running, execution)

    def _sampling(self, running: StepFunctions, piece: Piece | None) -> Any:
        watched, measuring = self._watched, self._measuring
        if watched is None or measuring is None or not measuring.samples:
            return contextlib.nullcontext()
        running.ready = self._was_ready
        return measuring.sampling(watched, piece)

    def _detach(self) -> None:
        try:
            attaching.detach(self)
            for holder in list(self._holders):
                vars(holder).pop(self._key, None)
        finally:
            self._measuring = self._watched = None
            super()._detach()

    def _disown(self) -> None:
        attaching.detach(self)
        self._measuring = self._watched = None
        super()._disown()
