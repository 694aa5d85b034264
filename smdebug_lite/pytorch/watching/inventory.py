"""The watched parameters in a fixed order, and which optimizer holds which, all held weakly."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from smdebug_lite.core.vitals import PARAMETERS, Layout, ParameterVitals
from smdebug_lite.pytorch.heap import Heap
from smdebug_lite.pytorch.models import Models, parameters_in
from smdebug_lite.pytorch.optimizers import parameters_of

_ABSENT = nn.Parameter(requires_grad=False)


@dataclass(slots=True)
class Holder:
    """An optimizer: the places of the watched parameters that it holds."""

    places: frozenset[int]
    groups: int
    number: int | None = None  # Given at its first update.


class Inventory:
    """Follows the models as they change."""

    def __init__(self, models: Models) -> None:
        self.layout = Layout(PARAMETERS, ParameterVitals._fields)
        self._models = models
        self._version = -1
        self._slots: list[tuple[weakref.ref[nn.Module], str]] = []
        self._holders: weakref.WeakKeyDictionary[Optimizer, Holder] = weakref.WeakKeyDictionary()
        self._searched = False
        self._numbered = 0

    def parameter(self, place: int) -> Tensor:
        """The parameter at a place in `layout`; an empty one if it is gone."""
        reference, attribute = self._slots[place]
        module = reference()
        if module is None or attribute not in module._parameters:
            return _ABSENT
        parameter = module._parameters[attribute]
        return _ABSENT if parameter is None else parameter

    def parameters(self) -> list[Tensor]:
        """All of them, in the order of `layout`."""
        return [self.parameter(place) for place in range(len(self._slots))]

    def update(self) -> bool:
        """Take in changes to the models, and say whether there were any."""
        if self._version == self._models.version:
            return False
        found = list(parameters_in(self._models.walk()))
        self._slots = [(weakref.ref(part.module), attribute) for part, attribute, _ in found]
        several = len({part.label for part, _, _ in found}) > 1
        names = (f"{p.name}.{name}" if p.plain_path or several else name for p, name, _ in found)
        lazy = [nn.parameter.is_lazy(parameter) for *_, parameter in found]
        self.layout = Layout(
            PARAMETERS,
            ParameterVitals._fields,
            tuple(names),
            tuple(type(part.module).__name__ for part, _, _ in found),
            tuple(0 if later else p.numel() for later, (*_, p) in zip(lazy, found, strict=True)),
        )
        self._version = -1 if any(lazy) else self._models.version
        for holder in self._holders.values():
            holder.groups = -1
        return True

    def holder(self, optimizer: Optimizer) -> Holder:
        """What an optimizer holds."""
        known = self._holders.get(optimizer)
        groups = len(getattr(optimizer, "param_groups", ()))
        if known is None or known.groups != groups:
            held = set(map(id, parameters_of(optimizer)))
            places = frozenset(n for n, p in enumerate(self.parameters()) if id(p) in held)
            number = known.number if known else None
            known = self._holders[optimizer] = Holder(places, groups, number)
        return known

    def number(self, holder: Holder) -> int:
        """An optimizer's number in the vitals."""
        if holder.number is None:
            holder.number, self._numbered = self._numbered, self._numbered + 1
        return holder.number

    def held_by_any(self) -> frozenset[int]:
        """The places of the parameters that some optimizer in the process holds."""
        if not self._searched:
            self._searched = True
            for optimizer in Heap.search().optimizers:
                self.holder(optimizer)
        return frozenset().union(*(self.holder(o).places for o in list(self._holders)))
