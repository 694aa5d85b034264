"""Saving what goes into and comes out of modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule

from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.pytorch import compiled
from smdebug_lite.pytorch.attach import Attachments
from smdebug_lite.pytorch.internals import in_checkpoint
from smdebug_lite.pytorch.models import INPUT, OUTPUT, Selection, Tap

_MAX_DEPTH = 16


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, in their order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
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
        self._faults = recorder.faults
        self._step: OpenStep | None = None
        self._selection: Selection | None = None
        self._counts: dict[str, int] = {}
        self._attached: dict[str, Attachments] = {}
        self._around_graphs: list[compiled.Around] = []
        self._in_graphs: list[tuple[compiled.Uncompiled, Attachments]] = []

    def begin(self, step: OpenStep | None, selection: Selection | None) -> None:
        """Turn to a new step. Hooks stay on if it wants the same modules as the last."""
        self._step = step
        self._counts.clear()
        while self._in_graphs:  # Ctrl-C skips even the hooks that run on an exception.
            self.leave_graph()
        if selection is self._selection:
            return
        self.untap()
        for around in self._around_graphs:
            around.remove()
        self._selection, self._around_graphs = selection, []
        for reference, taps in selection.graphs if selection else ():
            if (graph := reference()) is not None:
                enter = partial(self._enter_graph, taps)
                self._around_graphs.append(
                    compiled.Around(graph, enter, self.leave_graph, self._faults)
                )

    def tap(self, label: str, in_graph: bool) -> bool:
        """A model is about to run. Says whether `leave_graph` has to follow."""
        taps = self._selection.taps.get(label, ()) if self._selection else ()
        if in_graph and (asked_for := [tap for tap in taps if tap.asked_for]):
            self._attached.pop(label, Attachments(self._faults)).remove()
            self._enter_graph(asked_for)
            return True
        if taps and not in_graph and label not in self._attached:
            self._attached[label] = self._attach(taps)
        return False

    def untap(self) -> None:
        """The call that follows is not to be saved."""
        while self._attached:
            self._attached.popitem()[1].remove()

    def leave_graph(self, *call: Any) -> None:
        """A compiled module has returned."""
        if self._in_graphs:
            uncompiled, hooks = self._in_graphs.pop()
            hooks.remove()
            uncompiled.end()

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

    def _enter_graph(self, taps: Sequence[Tap], *call: Any) -> None:
        """Run one call of a compiled module eagerly, with hooks that no graph will ever see."""
        uncompiled = compiled.Uncompiled()
        if in_checkpoint():
            message = "Modules inside a compiled block that is checkpointed are not saved"
            self._faults.notice(message, f"{message}: backward has to run it the same way again.")
            taps = ()
        else:
            self._faults.notice(
                "uncompiled",
                f"To save {taps[0].name!r}, its compiled model runs uncompiled on saved steps.",
            )
            uncompiled.begin()
        self._in_graphs.append((uncompiled, self._attach(taps)))

    def _attach(self, taps: Sequence[Tap]) -> Attachments:
        hooks = Attachments(self._faults)
        for tap in taps:
            module = tap.module()
            if module is None or isinstance(module, ScriptModule):  # Python may not be its caller.
                continue
            if tap.inputs:  # Taken beforehand, since the module may work in place.
                hooks.before(module, partial(self.save_inputs, tap.name))
            if tap.outputs:
                hooks.after(module, partial(self._returned, tap.name + OUTPUT))
        return hooks

    def _returned(self, prefix: str, args: Any, kwargs: Any, output: Any) -> None:
        self.save(prefix, tensors_in(output))
