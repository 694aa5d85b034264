"""Noticing when a registered model is called, be it compiled or not."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch import compiled
from smdebug_lite.pytorch.attach import Attachments, guard_forward

# Gets the model's label, its arguments, and whether it runs compiled. Says if its return matters.
OnCall = Callable[[str, tuple[Any, ...], dict[str, Any], bool], bool]
OnReturn = Callable[[str, Any], None]


class ModelCalls:
    """Reports each call of one model once. Between saved steps it keeps a single hook on it."""

    def __init__(
        self, model: nn.Module, label: str, on_call: OnCall, on_return: OnReturn, faults: Faults
    ) -> None:
        self.model = weakref.ref(model)
        self._label, self._on_call, self._on_return = label, on_call, on_return
        self._faults = faults
        self._lasting = Attachments(faults)
        self._for_return = Attachments(faults)
        self._awaits_return = False
        self._in_wrapper = False
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # For a model compiled in place: our stand-in for its compiled call.
        self._stand_in: partial[Any] | None = None
        try:
            self._lasting.before(model, self._called)
        except (
            RuntimeError
        ):  # A TorchScript module takes no hooks; its optimizer will set the pace.
            return
        self.adopt_compiled_in_place()
        for wrapper in compiled.existing_wrappers(model):
            self.adopt_wrapper(wrapper)

    def adopt_wrapper(self, wrapper: nn.Module) -> None:
        """Listen to what `torch.compile` made of the model, too."""
        if wrapper not in self._wrappers:
            self._wrappers.add(wrapper)
            self._lasting.before(wrapper, self._wrapper_called)
            self._lasting.after(wrapper, self._wrapper_returned, always=True)

    def adopt_compiled_in_place(self) -> bool:
        """Get in front of the graph if `model.compile()` was called since we last looked."""
        model = self.model()
        call = None if model is None else model._compiled_call_impl
        if model is None or call is None or call is self._stand_in:
            return False
        before = guard_forward(model, self._wrapper_called, self._faults)
        after = guard_forward(model, self._wrapper_returned, self._faults)
        # Module.__getstate__ leaves this attribute out, so copies stay free of us.
        self._stand_in = partial(_call_between, call, before, after, self.model)
        model._compiled_call_impl = self._stand_in
        return True

    def remove(self) -> None:
        """Leave the model as it was."""
        self._lasting.remove()
        self._for_return.remove()
        model = self.model()
        if model is not None and self._stand_in and model._compiled_call_impl is self._stand_in:
            model._compiled_call_impl = self._stand_in.args[0]
        self._stand_in = None

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_wrapper:  # The wrapper is running the model uncompiled, and has reported it.
            return
        awaits = self._on_call(self._label, args, kwargs, False)
        if awaits is not self._awaits_return:
            self._awaits_return, model = awaits, self.model()
            if awaits and model is not None:
                self._for_return.after(model, self._returned)
            else:
                self._for_return.remove()

    def _returned(self, args: Any, kwargs: Any, output: Any) -> None:
        if not self._in_wrapper:
            self._on_return(self._label, output)

    def _wrapper_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._for_return.remove()  # Else the graph would be traced with it, and again without.
        self._awaits_return = False
        self._in_wrapper = True
        self._on_call(self._label, args, kwargs, True)

    def _wrapper_returned(self, args: Any, kwargs: Any, output: Any) -> None:
        self._in_wrapper = False
        self._on_return(self._label, output)


def _call_between(
    call: Callable[..., Any],
    before: Callable[..., None],
    after: Callable[..., None],
    model: weakref.ref[nn.Module],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_compiling():
        return call(*args, **kwargs)
    output = None
    try:
        before(model(), args, kwargs)
        output = call(*args, **kwargs)
        return output
    finally:
        after(model(), args, kwargs, output)
