"""The registered models: what their tensors are called, and which of them a plan wants.

Walking a model takes a millisecond per few hundred modules, so a plan's selection is kept until a
module or parameter is added or replaced.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from smdebug_lite.capture.plan import Plan
from smdebug_lite.core.records import Keep
from smdebug_lite.pytorch import compiled

GRADIENT_PREFIX = "gradient/"
INPUT, OUTPUT = "_input_", "_output_"


class Slot(NamedTuple):
    """Where a wanted parameter lives. Its module may swap the object, so it is looked up late."""

    keep: Keep
    module: weakref.ref[nn.Module]
    attribute: str

    def parameter(self) -> nn.Parameter | None:
        """The parameter that is there now."""
        module = self.module()
        if module is None or self.attribute not in module._parameters:
            return None
        return module._parameters[self.attribute]


class Tap(NamedTuple):
    """An inner module whose inputs or outputs are wanted."""

    name: str
    module: weakref.ref[nn.Module]
    inputs: bool
    outputs: bool


@dataclass(eq=False)
class Selection:
    """What one plan wants of the models."""

    values: list[Slot] = field(default_factory=list)
    gradients: list[Slot] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)
    taps_in_graph: bool = False  # Some tap lies inside a submodule that is compiled by itself.


class Models:
    """The models of one hook, held weakly. Each has a label: its class's name, made unique."""

    def __init__(self) -> None:
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._selections: dict[int, tuple[Plan, Selection]] = {}
        self._walked: set[int] = set()

    def add(self, model: nn.Module) -> str | None:
        """Register a model and return its label; None if it is registered already."""
        if any(root() is model for root in self._roots.values()):
            return None
        label = name = getattr(model, "original_name", None) or type(model).__name__
        number = 0
        while label in self._roots and self._roots[label]() is not None:
            number += 1
            label = f"{name}_{number}"
        self._roots[label] = weakref.ref(model)
        self._selections.clear()
        return label

    def note_change(self, parent: nn.Module) -> None:
        """`parent` is getting a new submodule or parameter."""
        if id(parent) in self._walked:
            self._selections.clear()

    def select(self, plan: Plan) -> Selection:
        """What `plan` wants."""
        if id(plan) not in self._selections:
            if len(self._selections) >= 32:
                self._selections.clear()
            self._selections[id(plan)] = (plan, self._select(plan))
        return self._selections[id(plan)][1]

    def name_of(self, wanted: nn.Module) -> str | None:
        """The name that a module's tensors begin with."""
        wanted = compiled.unwrap(wanted)
        return next((name for _, _, name, module in self._walk() if module is wanted), None)

    def parameter_ids(self) -> set[int]:
        """The identities of all parameters."""
        return {id(p) for *_, module in self._walk() for p in module._parameters.values()}

    def _walk(self) -> Iterator[tuple[str, str, str, nn.Module]]:
        """Each module with its model's label, its raw path, and the name of its tensors."""
        taken: set[str] = set()
        for label, root in self._roots.items():
            model, names = root(), set()
            for path, module in model.named_modules() if model is not None else ():
                name = _without_wrappers(path)
                names.add(name)
                if not name:
                    name = label
                elif name in taken:  # An earlier model has a module of this path too.
                    name = f"{label}.{name}"
                yield label, path, name, module
            taken |= names

    def _select(self, plan: Plan) -> Selection:
        selection, numbers = Selection(), _numbers_to_try(plan)
        seen: set[int] = set()
        graphs: list[str] = []
        for label, path, name, module in self._walk():
            self._walked.add(id(module))
            reference = weakref.ref(module)
            prefix = _without_wrappers(path)
            for attribute, parameter in module._parameters.items():
                if parameter is None or id(parameter) in seen:  # Tied ones go by their first name.
                    continue
                seen.add(id(parameter))
                full_name = f"{label}_{prefix}{'.' * bool(prefix)}{attribute}"
                if keep := plan[full_name]:
                    selection.values.append(Slot(keep, reference, attribute))
                if keep := plan[GRADIENT_PREFIX + full_name]:
                    selection.gradients.append(Slot(keep, reference, attribute))
            # The model's own tensors are taken where it is called, and a compiled submodule's at
            # its wrapper.
            if not path or path.rpartition(".")[2] == compiled.WRAPPED:
                continue
            inputs, outputs = (
                any(plan.wants(f"{name}{side}{n}") for n in numbers) for side in (INPUT, OUTPUT)
            )
            if inputs or outputs:
                selection.taps.append(Tap(name, reference, inputs, outputs))
                in_place = module._compiled_call_impl is not None
                selection.taps_in_graph |= in_place or path.startswith(tuple(graphs))
            if compiled.is_compiled(module):
                graphs.append(f"{path}.")
        return selection


def _without_wrappers(path: str) -> str:
    if compiled.WRAPPED not in path:
        return path
    return ".".join(part for part in path.split(".") if part != compiled.WRAPPED)


def _numbers_to_try(plan: Plan) -> list[int]:
    """Values of i for which `<module>_output_<i>` shows whether a module is wanted at all."""
    numbers = {0}
    for wish in plan.wishes:
        for name in wish.tensor_names:
            numbers.update(map(int, re.findall(r"put_(\d{1,9})$", name)))
        for pattern in wish.patterns:
            if re.search(r"[\d$]|\\[dDZ]", pattern):
                numbers.update(range(12), range(20, 101, 10))
                numbers.update(map(int, re.findall(r"\d{1,9}", pattern)))
    return sorted(numbers)
