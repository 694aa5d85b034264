"""The modules at whose calls a phase begins and ends.

Those are the watched models. A script may go round a model's own call, with `.forward()` or by
calling its parts, so its children stand in until the model itself is seen to train. Other models in
the process, such as a teacher, are timed, so that their time is not taken for a wait for data.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch import census, compiled
from smdebug_lite.pytorch.calls import ModelCalls
from smdebug_lite.pytorch.models import Models
from smdebug_lite.pytorch.watching.surroundings import callable_children

MODEL, PART, BYSTANDER = "model", "part", "bystander"

_MAX_BYSTANDERS = 8
_MAX_PARTS = 256


@dataclass(slots=True, eq=False)
class Entry:
    """One such module. Only a watched model has a `label`."""

    kind: str
    name: str
    module: weakref.ref[nn.Module]
    label: str | None = None
    in_graph: bool = False


class Entries:
    """Calls `enter(entry, args, kwargs)` and `leave(..., output)`, for all but watched models."""

    def __init__(
        self, enter: Callable[..., None], leave: Callable[..., None], faults: Faults
    ) -> None:
        self.last_name = ""
        self.saw_graph = False
        self._enter, self._leave, self._faults = enter, leave, faults
        self.models: dict[str, Entry] = {}
        self._parts: dict[str, list[compiled.Around]] = {}
        self._bystanders: list[compiled.Around] = []
        self._parallel: weakref.WeakKeyDictionary[nn.Module, compiled.Around]
        self._parallel = weakref.WeakKeyDictionary()

    def add(self, watched: list[ModelCalls], models: Models) -> None:
        """Take in newly registered models."""
        parts = models.walk()
        names = {id(part.module): part.name for part in parts}
        for calls in watched:
            model, known = calls.model(), self.models.get(calls.label)
            if model is not None and (known is None or known.module() is not model):
                self.models[calls.label] = Entry(MODEL, calls.label, calls.model, calls.label)
                inner = itertools.islice(callable_children(model), _MAX_PARTS)
                children = () if compiled.is_compiled(model) else inner
                entries = (Entry(PART, names[id(c)], weakref.ref(c)) for c in children)
                _remove(self._parts.get(calls.label, []))
                self._parts[calls.label] = self._listen(entries)
        _remove(self._bystanders)
        for parallel in census.instances(nn.DataParallel):
            self.adopt_parallel(parallel, vars(parallel).get("_modules", {}).get("module"))
        outermost = census.outermost_modules()
        others = [m for m in outermost if not any(id(p) in names for p in m.modules())]
        others.sort(key=lambda module: -sum(1 for _ in module.parameters()))
        self._bystanders = self._listen(
            Entry(BYSTANDER, type(module).__name__, weakref.ref(form))
            for module in others[:_MAX_BYSTANDERS]
            for form in census.wrappers_of(module) or [module]
        )

    def adopt_parallel(self, parallel: nn.DataParallel, model: object) -> None:
        """On several GPUs a DataParallel calls replicas, and never the model itself."""
        known = next((entry for entry in self.models.values() if entry.module() is model), None)
        if known is None or model is None or parallel in self._parallel:
            return
        entry, wrapper = Entry(PART, known.name, known.module), weakref.ref(parallel)

        def enter(args: Any, kwargs: Any) -> None:
            if len(getattr(wrapper(), "device_ids", ())) > 1:
                self._enter(entry, args, kwargs)

        leave = partial(self._leave, entry)
        self._parallel[parallel] = compiled.Around(parallel, enter, leave, self._faults)

    def called(self, label: str, in_graph: bool) -> Entry:
        """The entry of a watched model that is being called."""
        entry = self.models[label]
        entry.in_graph, self.last_name = in_graph, label
        self.saw_graph |= in_graph
        # A LightningModule may be called itself to validate, and part by part to train.
        if self._parts and (in_graph or torch.is_grad_enabled()):
            _remove(self._parts.pop(label, []))
        return entry

    def remove(self) -> None:
        """Take the hooks off."""
        for hooks in (self._bystanders, list(self._parallel.values()), *self._parts.values()):
            _remove(hooks)

    def _listen(self, entries: Any) -> list[compiled.Around]:
        hooks = []
        for entry in entries:
            module = entry.module()
            entry.in_graph = compiled.is_compiled(module)
            before, after = partial(self._enter, entry), partial(self._leave, entry)
            hooks.append(compiled.Around(module, before, after, self._faults))
        return hooks


def _remove(hooks: list[compiled.Around]) -> None:
    while hooks:
        hooks.pop().remove()
