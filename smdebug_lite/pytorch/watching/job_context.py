"""What else in the process bears on a step: loaders, other ranks, the scaler, an evaluation's loss.

For a moment after an evaluating call, Python's profile function listens. The loss is the first
single float that a function with "loss" in its name returns, or whose `item()` is taken on a
line that says "loss". Nothing is patched, and nothing is done while the script profiles itself.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from smdebug_lite.capture.flight.clock import Clock
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.patches import Patch
from smdebug_lite.profiler.thinning import COMMUNICATION, DATA, GAP
from smdebug_lite.pytorch.module_hooks import contained

_LOSS = re.compile(r"loss|criterion|cross_entropy|kl_div", re.IGNORECASE)
_MAX_EVENTS = 400
# After this many calls in a row with no loss, as in generation, only every so often is tried.
_PATIENCE, _RETRY_EVERY = 4, 16


class LoaderTimer:
    """Tells the clock how long the training thread waits for any DataLoader."""

    def __init__(self, clock: Clock, faults: Faults) -> None:
        self._attempt, self._clock, self._on = faults.attempt, clock, True
        self._patch = Patch(dataloader._BaseDataLoaderIter, "__next__", self._timed)

    def remove(self) -> None:
        """Stop timing."""
        self._on = False
        self._patch.undo()

    def _timed(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(fetch)
        def timed(iterator: Any) -> Any:
            if is_compiling() or not self._on or get_ident() != self._clock.thread:
                return fetch(iterator)
            before = self._attempt(self._clock.interrupt, DATA)
            try:
                return fetch(iterator)
            finally:
                self._attempt(self._clock.resume, GAP if before is None else before)

        return timed


class WaitMarks:
    """Tells the clock of the waits for other ranks."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._before = clock, GAP

    def wait_begins(self, name: str) -> None:
        """The rank starts to wait."""
        self._before = self._clock.interrupt(COMMUNICATION, name)

    def wait_ends(self, failed: bool) -> None:
        """If the collective has failed, the crash that follows is filed under communication."""
        if not failed:
            self._clock.resume(self._before)


class ScaledLoss:
    """Remembers the loss that GradScaler was last given, whose scaled form may overflow."""

    def __init__(self, faults: Faults) -> None:
        self._note = contained(self._remember, faults)
        self.latest: tuple[Tensor | None, Tensor | None] | None = None
        self._patch: Patch | None = None

    def listen(self) -> None:
        """Begin."""
        self._patch = Patch(GradScaler, "scale", self._noting)

    def take(self, root: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the plain loss of the one that is about to go backward."""
        (scale, plain), self.latest = self.latest or (None, None), None
        return scale, root if root is None or plain is None else plain

    def remove(self) -> None:
        """Stop listening."""
        self.latest = None
        if self._patch:
            self._patch.undo()

    def _noting(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(scale)
        def noting(scaler: GradScaler, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            self._note(scaler, outputs)
            return scaled

        return noting

    def _remember(self, scaler: GradScaler, outputs: Any) -> None:
        if scaler.is_enabled():
            is_loss = isinstance(outputs, Tensor) and outputs.numel() == 1
            self.latest = scaler._scale, outputs.detach().reshape(()) if is_loss else None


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
