"""The registered loss modules, and telling the user when a loss is never saved."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from smdebug_lite.capture.plan import Plan
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch import census, compiled
from smdebug_lite.pytorch.attach import Attachments


class Losses:
    """Calls `on_loss(name, args, kwargs, output)` while it is listening."""

    def __init__(self, on_loss: Callable[[str, Any, Any, Any], None], faults: Faults) -> None:
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._on_loss, self._faults = on_loss, faults
        self._hooks = Attachments(faults)
        # These may run inside a graph, which would be compiled again if their hook came and went.
        self._unheard: set[str] = set()
        self._inner_output = 0
        self._due_steps = 0
        self._missed = self._saved = False

    def add(self, loss: nn.Module) -> str:
        """Register a loss module, with what torch.compile has made of it, and return its name."""
        loss = compiled.unwrap(loss)
        if loss not in self.names:
            self.names[loss] = type(loss).__name__
            self._unheard.add(self.names[loss])
            for module in (loss, *census.wrappers_of(loss)):
                self.adopt(module, loss)
        return self.names[loss]

    def adopt(self, module: nn.Module, loss: nn.Module) -> None:
        """Listen to `module` under the name of `loss`, if that is registered."""
        if loss in self.names:
            self.names[module] = self.names[loss]
            self._hooks.remove()
            self.listen(True)

    def listen(self, on: bool) -> None:
        """Put the hooks on, or take them off if that is safe."""
        if not (on or self._unheard or len(set(self.names.values())) < len(self.names)):
            self._hooks.remove()
        elif not self._hooks:
            for module, name in self.names.items():
                self._hooks.after(module, partial(self._heard, name, compiled.is_wrapper(module)))

    def remove(self) -> None:
        """Take the hooks off."""
        self._hooks.remove()

    def note_due_step(self, plan: Plan) -> None:
        """A step begins on which something is due."""
        if not self._saved and any(wish.name == CollectionKeys.LOSSES for wish in plan.wishes):
            self._due_steps += 1
            if self._due_steps > 2:
                self.warn_if_never_saved()

    def note_value(self, due: bool) -> None:
        """A loss was computed, on a step that is due or not."""
        self._saved |= due
        self._missed |= not due

    def warn_if_never_saved(self) -> None:
        """With two calls of a model per loss, an even interval may always pick the first."""
        if self._due_steps and self._missed and not self._saved:
            self._faults.notice(
                "losses missed",
                "No loss is saved: each call of a model is a step, and the loss comes on steps "
                "that are not due. Call hook.mark_step() where each iteration begins.",
            )

    def _heard(self, name: str, is_wrapper: bool, args: Any, kwargs: Any, output: Any) -> None:
        self._unheard.discard(name)
        # A wrapper that runs uncompiled passes on what its module has reported already.
        repeated = is_wrapper and id(output) == self._inner_output
        self._inner_output = 0 if is_wrapper else id(output)
        if not repeated:
            self._on_loss(name, args, kwargs, output)
