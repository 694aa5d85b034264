"""The events of Hugging Face's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from smdebug_lite.core.faults import guarded, guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patches import Patch
from smdebug_lite.core.vitals import numbered
from smdebug_lite.pytorch.trainers.steps import TrainerEvents, TrainerSteps


class HuggingFaceEvents(TrainerEvents):
    """The methods of a `TrainerCallback`."""

    _logs_evaluation = _ended_by_train = False
    _evaluations = 0  # Since the latest update. Each is of another data set.

    @guarded_for_user  # A folder that is taken is the script's to hear of.
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._evaluations = 0
        self._begin(kwargs["model"], lambda: state.global_step)
        self._tell(TrainerSteps.expect_evaluation)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logs_evaluation, self._evaluations = False, 0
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
        self._tell(TrainerSteps.end_evaluation, numbered(self._evaluations))
        self._tell(TrainerSteps.expect_evaluation)

    @guarded
    def on_evaluate(self, *event: Any, **kwargs: Any) -> None:
        self._logs_evaluation, self._evaluations = False, self._evaluations + 1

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


def join_trainers(hook: Any, module: Any) -> Patch:
    """Have each trainer with no callback of ours tell this hook. `module` has the callbacks."""
    events = HuggingFaceEvents(hook)

    def telling(call_event: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call_event)
        def tell(handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
            control = call_event(handler, event, *args, **kwargs)
            has_own = any(isinstance(each, TrainerEvents) for each in handler.callbacks)
            if not has_own and (listen := getattr(events, event, None)):
                hook._faults.attempt(
                    listen, *args[:2], control, **kwargs | {"model": handler.model}
                )
            return control

        return tell

    return Patch(module.CallbackHandler, "call_event", telling)
