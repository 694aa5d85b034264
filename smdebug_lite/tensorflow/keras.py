"""The Keras hook: a callback for `fit`, `evaluate` and `predict`, and a recorder of own loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keras.callbacks import Callback

from smdebug_lite.core.faults import guarded
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.tensorflow.handed import HandedValues
from smdebug_lite.tensorflow.profiling import attach_for_keras

Logs = Mapping[str, Any] | None


class KerasHook(HandedValues, Callback):
    """Records a Keras job. Each batch is a step, and modes are set for you.

    docs/saving.md explains the arguments, and docs/tensorflow.md the tensors' names.
    """

    _no_step_advice = "Pass callbacks=[hook] to fit, or use hook.wrap_tape in a loop of your own."

    # Nothing waits for `on_*_batch_end`, so Keras may keep calling it from its thread pool.
    async_safe = True

    # Keras 2 then leaves logs on their device, and does not wait for each step.
    _supports_tf_logs = True

    _train_logs: Mapping[str, Any]  # Those of this epoch that are saved already.

    @guarded
    def on_train_begin(self, logs: Logs = None) -> None:
        self._begin_loop(self.model, "train", self._knows_length())

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._in_epoch, self._train_logs = True, {}
        if self._fitted is not self.model or self.mode is not ModeKeys.TRAIN:
            self._begin_loop(self.model, "train", self._knows_length())

    @guarded
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Save the epoch's logs, due or not: training's at its last step, validation's at its."""
        self._in_epoch = False
        self._end_batches()
        if self._recorder and logs and self._logs is not None:
            self._save_logs({k: v for k, v in logs.items() if k not in self._train_logs}, True)
            self._faults.raise_if_strict()

    @guarded
    def on_train_end(self, logs: Logs = None) -> None:
        self._in_epoch = False
        self._end_loop()

    @guarded
    def on_test_begin(self, logs: Logs = None) -> None:
        self._end_batches()
        validates = self._in_epoch and self.mode is ModeKeys.TRAIN and self._fitted is self.model
        if validates and self._recorder:
            self._train_logs = self._save_logs(self._logs, due_or_not=True)
        self._begin_loop(self.model, "test", self._knows_length() and not self._in_epoch)

    @guarded
    def on_test_end(self, logs: Logs = None) -> None:
        self._end_batches()
        if self._in_epoch and self._recorder:
            self._save_logs(self._logs, due_or_not=True)
        self._end_loop()

    @guarded
    def on_predict_begin(self, logs: Logs = None) -> None:
        self._begin_loop(self.model, "predict", self._knows_length())

    @guarded
    def on_predict_end(self, logs: Logs = None) -> None:
        self._end_loop()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.mode is not ModeKeys.TRAIN:  # A callback has run `evaluate` with this hook.
            self._begin_loop(self.model, "train", False)
        self._begin_batch(batch)

    @guarded
    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._begin_batch(batch)

    on_predict_batch_begin = on_test_batch_begin

    @guarded
    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._current is not None or self._running is None:
            self._end_batch(logs)

    on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def _implements_train_batch_hooks(self) -> bool:
        """Keras 2 asks."""
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        Callback.__init__(self)
        self.params = None  # Keras 2 leaves it unset.
        self._in_epoch = False
        self._train_logs = {}
        super()._start(resume, max_buffer_bytes)
        if self._profiler:
            attach_for_keras(self._profiler, self._faults)

    def _knows_length(self) -> bool:
        return bool(self.params and self.params.get("steps"))
