"""Saving what goes into and comes out of modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.pytorch.attach import Attachments
from smdebug_lite.pytorch.models import INPUT, OUTPUT, Selection, Tap

_MAX_DEPTH = 16


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, in their order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif depth < _MAX_DEPTH:
            found += tensors_in(item, depth + 1)
    return found


class Activations:
    """Names and saves the tensors of the current step, with hooks only on the wanted modules."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hooks = Attachments(recorder.faults)
        self._attached_for: Selection | None = None
        self._step: OpenStep | None = None
        self._counts: dict[str, int] = {}

    def begin(self, step: OpenStep | None, selection: Selection | None) -> None:
        """Turn to a new step. Hooks stay on if it wants the same modules as the last."""
        self._step = step
        self._counts.clear()
        if selection is not self._attached_for:
            self._hooks.remove()
            self._attached_for = selection
            for tap in selection.taps if selection else ():
                self._attach(tap)

    def save_inputs(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Save `<name>_input_<i>`. Keyword arguments are numbered after the others."""
        self.save(name + INPUT, tensors_in((args, kwargs) if kwargs else args))

    def save_outputs(self, name: str, output: Any) -> None:
        """Save `<name>_output_<i>`."""
        self.save(name + OUTPUT, tensors_in(output))

    def save(self, prefix: str, values: list[Any]) -> None:
        """Save what the plan wants of `<prefix><i>`, where i runs on through the step."""
        step = self._step
        if step is None:
            return
        first = self._counts.get(prefix, 0)
        self._counts[prefix] = first + len(values)
        for number, value in enumerate(values, first):
            if keep := step.plan[f"{prefix}{number}"]:
                self._recorder.save(step, keep, value)

    def _attach(self, tap: Tap) -> None:
        module, name = tap.module(), tap.name
        if module is None or hasattr(module, "_c"):  # TorchScript modules take no hooks.
            return
        if tap.inputs:  # Taken beforehand, since the module may work in place.
            self._hooks.before(module, lambda args, kwargs: self.save_inputs(name, args, kwargs))
        if tap.outputs:
            self._hooks.after(module, lambda args, kwargs, output: self.save_outputs(name, output))
