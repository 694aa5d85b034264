"""Finding an evaluation's loss, which no backward pass gives away.

For a moment after an evaluating call, Python's profile function listens. The loss is the first
single float that a function with "loss" in its name returns, or whose `item()` is taken on a
line that says "loss". Nothing is patched, and nothing is done while the script profiles itself.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from smdebug_lite.core.faults import Faults

_LOSS = re.compile(r"loss|criterion|cross_entropy|kl_div", re.IGNORECASE)
_MAX_EVENTS = 400
# After this many calls in a row with no loss, as in generation, only every so often is tried.
_PATIENCE, _RETRY_EVERY = 4, 16


def is_loss(value: Any) -> bool:
    """Whether a value could be one."""
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


class LossListener:
    """Calls `on_loss` with at most one tensor for each `listen`."""

    def __init__(self, on_loss: Callable[[Tensor], None], faults: Faults) -> None:
        self.listening = False
        self._on_loss = on_loss
        self._listener = partial(faults.attempt, self._hear)
        self._events = self._misses = 0
        self._function: FrameType | None = None

    def listen(self, output: Any) -> None:
        """A model has returned this."""
        own: Any = output.get("loss") if isinstance(output, dict) else output
        if is_loss(own):
            self._on_loss(own)
            return
        self._misses += 1
        if sys.getprofile() is None and (
            self._misses <= _PATIENCE or not self._misses % _RETRY_EVERY
        ):
            self.listening, self._events = True, 0
            sys.setprofile(self._listener)

    def stop(self, training_resumes: bool = False) -> None:
        """Stop listening."""
        if training_resumes:
            self._misses = 0
        if self.listening and sys.getprofile() is self._listener:
            self.listening, self._function = False, None
            sys.setprofile(None)

    remove = stop

    def _hear(self, frame: FrameType, event: str, value: Any) -> None:
        self._events += 1
        code, loss = frame.f_code, None
        if event == "call" and self._function is None and _is_loss_function(frame):
            self._function = frame  # The outermost: a loss may be a sum of others.
        elif event == "return" and frame is self._function:
            self._function, loss = None, value if is_loss(value) else None
        elif event == "c_call" and _is_item(value):
            if _LOSS.search(linecache.getline(code.co_filename, frame.f_lineno)):
                loss = value.__self__
        elif self._events > _MAX_EVENTS or (event == "call" and "_dynamo" in code.co_filename):
            self.stop()
        if loss is not None:
            self.stop(training_resumes=True)
            self._on_loss(loss)


def _is_loss_function(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(_LOSS.search(getattr(code, "co_qualname", code.co_name)))


def _is_item(function: Any) -> bool:
    name = getattr(function, "__name__", None)
    return name == "item" and is_loss(getattr(function, "__self__", None))
