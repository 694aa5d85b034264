"""Noticing when a registered model is called, be it compiled or not."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch import compiled
from smdebug_lite.pytorch.attach import Attachments

# Gets the model's label, its arguments, and whether it runs compiled. Says if its return matters.
OnCall = Callable[[str, tuple[Any, ...], dict[str, Any], bool], bool]
# Gets the label and the output, which is None if the call has raised.
OnReturn = Callable[[str, Any], None]


class ModelCalls:
    """Reports each call of one model once. Between saved steps it keeps a single hook on it."""

    def __init__(
        self, model: nn.Module, label: str, on_call: OnCall, on_return: OnReturn, faults: Faults
    ) -> None:
        self.model, self.label = weakref.ref(model), label
        self._on_call, self._on_return = on_call, on_return
        self._faults = faults
        self._lasting = Attachments(faults)
        self._for_return = Attachments(faults)
        self._awaits_return = False
        self._in_wrapper = False
        self._around: weakref.WeakKeyDictionary[nn.Module, compiled.Around]
        self._around = weakref.WeakKeyDictionary()
        self._lasting.before(model, self._called)
        self.adopt_compiled_in_place()

    def adopt(self, module: nn.Module) -> bool:
        """Listen to the model's compiled form too, and say whether that is new."""
        if module in self._around and self._around[module].is_in_front():
            return False
        callbacks = self._wrapper_called, self._wrapper_returned
        self._around[module] = compiled.Around(module, *callbacks, self._faults)
        return True

    def adopt_compiled_in_place(self) -> bool:
        """Get in front of the graph if `model.compile()` was called since we last looked."""
        model = self.model()
        return model is not None and model._compiled_call_impl is not None and self.adopt(model)

    def remove(self) -> None:
        """Leave the model as it was."""
        self._lasting.remove()
        self._for_return.remove()
        for around in self._around.values():
            around.remove()

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_wrapper:  # The wrapper is running the model uncompiled, and has reported it.
            return
        awaits = self._on_call(self.label, args, kwargs, False)
        if awaits is not self._awaits_return:
            self._awaits_return, model = awaits, self.model()
            if awaits and model is not None:
                self._for_return.after(model, self._returned, always_call=True)
            else:
                self._for_return.remove()

    def _returned(self, args: Any, kwargs: Any, output: Any) -> None:
        if not self._in_wrapper:
            self._on_return(self.label, output)

    def _wrapper_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._for_return.remove()  # Else the graph would be traced with it, and again without.
        self._awaits_return = False
        self._in_wrapper = True
        self._on_call(self.label, args, kwargs, True)

    def _wrapper_returned(self, args: Any, kwargs: Any, output: Any) -> None:
        self._in_wrapper = False
        self._on_return(self.label, output)
