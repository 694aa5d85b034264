"""Values that the user hands to the Keras hook, eagerly or from inside a `tf.function`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.values import closest, to_float
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError
from smdebug_lite.tensorflow import in_graph, replicas, updates, values
from smdebug_lite.tensorflow.internals import unconverted
from smdebug_lite.tensorflow.joining import Parts
from smdebug_lite.tensorflow.loops import LoopHook
from smdebug_lite.tensorflow.taps import Taps

_GRADIENTS = "smdebug_gradients"
_LOG_NAMES = {
    "smdebug_x": (Keys.INPUTS, "inputs"),
    "smdebug_y": (Keys.OUTPUTS, "labels"),
    "smdebug_y_pred": (Keys.OUTPUTS, "predictions"),
}
_MAX_EARLY_SCALARS = 1000


class HandedValues(LoopHook):
    """The `save_*` methods."""

    @unconverted
    @guarded_for_user
    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        save = partial(super().save_scalar, name, sm_metric=sm_metric, timestamp=timestamp)
        if (replica := replicas.current()) and replica.number:
            return
        if values.traced_graph() is not None:
            self._call_back(name, value, partial(self._tell, name, save))
        elif self._may_wait_for_mode() and self._is_one_number(value):
            when = now_us() / 1e6 if timestamp is None else to_float("timestamp", timestamp)
            self._early_scalars.append(partial(save, self._snapshot(value), timestamp=when))
        else:
            save(value)

    @unconverted
    @guarded_for_user
    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = Keys.DEFAULT,
    ) -> None:
        listed = collections_to_write
        names = [listed] if isinstance(listed, str) else list(listed)
        save = partial(super().save_tensor, tensor_name, collections_to_write=names)
        if replica := replicas.current():
            key, parts = (tensor_name, tuple(names)), self._handed_parts
            self._call_back(tensor_name, tensor_value, lambda v: parts.send(replica, {key: v}))
        elif values.traced_graph() is not None:
            self._call_back(tensor_name, tensor_value, partial(self._tell, tensor_name, save))
        else:
            return save(tensor_value)
        self._filled.update(names)

    @unconverted
    @guarded_for_user
    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Save a value under this name in `metrics`, if that is due."""
        self._save_named([(Keys.METRICS, str(tensor_name), tensor_value)])

    @unconverted
    def save_tape_logs(self, model_inputs: Any = None, outputs: Any = None) -> None:
        """Save the step's `inputs` and `predictions`, if they are due."""
        self.save_smdebug_logs({"smdebug_x": model_inputs, "smdebug_y_pred": outputs})

    @unconverted
    @guarded_for_user
    def save_smdebug_logs(self, logs: Mapping[str, Any]) -> None:
        """Save `smdebug_x`, `smdebug_y`, `smdebug_y_pred` and `smdebug_gradients`, if due.

        `fit` sees these by itself, unless a `train_step` bypasses the model or the optimizer.
        """
        if not isinstance(logs, Mapping):
            raise SMDebugTypeError(f"save_smdebug_logs takes a dict, not {logs!r:.80}.")
        for key in logs.keys() - {*_LOG_NAMES, _GRADIENTS}:
            hint = closest(str(key), [*_LOG_NAMES, _GRADIENTS], limit=4)
            raise SMDebugValueError(f"save_smdebug_logs does not know the key {key!r}.{hint}")
        named = [(*_LOG_NAMES[key], value) for key, value in logs.items() if key != _GRADIENTS]
        if not self._in_call:
            self._save_named(named, logs.get(_GRADIENTS))
        elif taps := self._taps():
            for entry in named:
                taps.offer(*entry)
            with self._contained("smdebug_gradients"):
                taps.offer_gradients(*self._paired(logs.get(_GRADIENTS)))

    @unconverted
    def set_gradients(self, gradients: Any = None, gradients_and_variables: Any = None) -> None:
        """Save gradients, if due: pairs, or one for each of the model's trainable variables."""
        given = gradients if gradients_and_variables is None else gradients_and_variables
        self.save_smdebug_logs({_GRADIENTS: given})

    @guarded_for_user
    def flush(self) -> None:
        self._save_early_scalars()
        super().flush()

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._early_scalars: list[Callable[[], None]] = []
        self._handed_parts = Parts(self._save_joined, self._faults)
        super()._start(resume, max_buffer_bytes)

    def _begin_step(self) -> OpenStep | None:
        step = super()._begin_step()
        if self._early_scalars:
            self._save_early_scalars()
        return step

    @guarded_for_user
    def close(self) -> None:
        try:
            self._save_early_scalars()
        finally:
            super().close()

    def _may_wait_for_mode(self) -> bool:
        """A scalar from before the first step is filed under it, whose mode is not known yet."""
        early = self._counter.at is None and self.mode is ModeKeys.GLOBAL
        return early and bool(self._recorder) and len(self._early_scalars) < _MAX_EARLY_SCALARS

    def _save_early_scalars(self) -> None:
        saves, self._early_scalars = self._early_scalars, []
        for save in saves:
            save()

    def _call_back(self, name: str, value: Any, send: Callable[[Any], None]) -> None:
        if self._recorder and in_graph.can_call_back(self._faults):
            with self._contained(repr(name)):
                dense = values.plain(value)
                if dense is None:
                    raise SMDebugTypeError(f"this {type(value).__name__} has no dense form")
                send(dense)

    def _tell(self, name: str, save: Callable[[Any], None], value: Any) -> None:
        def listen(arrays: list[Any]) -> None:
            with self._contained(repr(name)):
                if self._recorder:  # The graph outlives the hook.
                    save(arrays[0])

        in_graph.tell(listen, [value])

    def _save_joined(self, name: str, collections: tuple[str, ...], value: Any) -> None:
        if self._recorder:
            super().save_tensor(name, value, collections)

    def _save_named(self, named: list[tuple[str, str, Any]], gradients: Any = None) -> None:
        if not self._is_recording():
            return
        if values.traced_graph() is None:
            plan = self._current.plan if self._current else None
        elif in_graph.can_call_back(self._faults):
            plan = self._plan_for_any_step(ModeKeys.TRAIN)
        else:
            plan = None
        if plan is not None:
            with self._contained(", ".join(repr(name) for _, name, _ in named) or "the gradients"):
                taps = Taps(plan, self._catalog, self._faults)
                for entry in named:
                    taps.note(*entry)
                taps.note_gradients(*self._paired(gradients))
                self._save_all(taps.caught())
            self._faults.raise_if_strict()

    def _paired(self, gradients: Any) -> tuple[list[Any], list[Any]]:
        given = [] if gradients is None else list(gradients)
        if all(isinstance(item, tuple) for item in given):
            return updates.unzipped(given)
        variables = [v for model in self._models() for v in model.trainable_variables]
        if len(variables) != len(given):
            raise SMDebugValueError(
                f"there are {len(given)} gradients for {len(variables)} trainable variables; "
                "give (gradient, variable) pairs, or call register_model"
            )
        return given, variables
