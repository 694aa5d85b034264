"""A callback for Hugging Face's `Trainer`.

Trainer(model, args, callbacks=[WatchCallback("runs/a")])
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

from transformers import Trainer, TrainerCallback

from smdebug_lite.core import environment
from smdebug_lite.core.faults import guarded
from smdebug_lite.core.patches import Patch
from smdebug_lite.pytorch.trainers.huggingface import HuggingFaceEvents
from smdebug_lite.trainers.callback import BaseCallback

__all__ = ["WatchCallback"]


class WatchCallback(HuggingFaceEvents, BaseCallback, TrainerCallback):
    """Does what `smdebug_lite.watch` does, for each `train()`. See docs/trainers.md."""

    def __new__(cls, *args: Any, **kwargs: Any) -> WatchCallback:
        if environment.smdebug_enabled():
            _wrap_train()
        return super().__new__(cls)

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
