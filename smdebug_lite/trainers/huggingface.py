"""A callback for Hugging Face's `Trainer`.

Trainer(model, args, callbacks=[WatchCallback("runs/a")])
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

from accelerate.state import GradientState
from transformers import Trainer, TrainerCallback

from smdebug_lite.core import environment
from smdebug_lite.core.faults import guarded, guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patches import Patch
from smdebug_lite.trainers.callback import BaseCallback
from smdebug_lite.trainers.trainer_steps import TrainerSteps

__all__ = ["WatchCallback"]


class WatchCallback(BaseCallback, TrainerCallback):
    """Does what `smdebug_lite.watch` does, for each `train()`. See docs/trainers.md."""

    _logs_evaluation = _ended_by_train = False

    def __new__(cls, *args: Any, **kwargs: Any) -> WatchCallback:
        if environment.smdebug_enabled():
            _wrap_train()
        return super().__new__(cls)

    @guarded_for_user  # A folder that is taken is the script's to hear of.
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        gradients = GradientState()
        self._begin(kwargs["model"], lambda: state.global_step, lambda: gradients.sync_gradients)
        self._tell(TrainerSteps.expect_evaluation)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logs_evaluation = False
        self._tell(TrainerSteps.expect_training)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tell(TrainerSteps.end_update)
        self._tell(TrainerSteps.expect_evaluation)  # The trainer does not say when one begins.
        if self._tell(TrainerSteps.should_stop):
            control.should_training_stop = True

    @guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logs_evaluation = True
        self._tell(TrainerSteps.end_evaluation)
        self._tell(TrainerSteps.expect_evaluation)

    @guarded
    def on_evaluate(self, *event: Any, **kwargs: Any) -> None:
        self._logs_evaluation = False

    on_predict = on_evaluate

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        metrics = dict(logs or {})
        if self._logs_evaluation:
            metrics.pop("epoch", None)  # That series is training's.
        mode = ModeKeys.EVAL if self._logs_evaluation else ModeKeys.TRAIN
        self._save_metrics(metrics.items(), mode)

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._ended_by_train:  # A subclass has a `train` of its own.
            self._end()

    @guarded
    def _leave_train(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._ended_by_train = False
        self._end(error)


@cache
def _wrap_train() -> Patch:
    """No event tells a callback that training has failed, so `Trainer.train` is wrapped, once.

    After a success, too, the hook closes there: the progress bar is then out of the verdict's way.
    """
    return Patch(Trainer, "train", _ending_callbacks)


def _ending_callbacks(train: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(train)
    def ending(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, WatchCallback):
                    callback._ended_by_train = True
                    stack.push(callback._leave_train)
            return train(trainer, *args, **kwargs)

    return ending
