"""The watched parameters in a fixed order, and which optimizer holds which, all held weakly."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smdebug_lite.core import vitals
from smdebug_lite.core.vitals import PARAMETERS, STEP_LAYOUT, Layout, ParameterVitals
from smdebug_lite.pytorch import census, sharding
from smdebug_lite.pytorch.models import Home, Models, parameters_in
from smdebug_lite.pytorch.optimizers import parameters_of

_DEVICES_SAMPLED = 64
_ABSENT = nn.Parameter(requires_grad=False)


@dataclass(slots=True)
class Holder:
    """An optimizer: the places of the watched parameters that it holds."""

    optimizer: Callable[[], Optimizer | None]
    places: frozenset[int]
    groups: int
    number: int | None = None  # Given at its first update.


NO_HOLDER = Holder(type(None), frozenset(), -1)


class Inventory:
    """Follows the models as they change. With `fingerprints`, the layout has that column."""

    def __init__(self, models: Models, fingerprints: bool) -> None:
        self.step_layout = STEP_LAYOUT
        self._columns = ParameterVitals._fields + (vitals.FINGERPRINT,) * fingerprints
        self.layout = Layout(PARAMETERS, ParameterVitals._fields)
        self._models = models
        self._version = -1
        self.homes: list[Home] = []
        self._holders: weakref.WeakKeyDictionary[Optimizer, Holder] = weakref.WeakKeyDictionary()
        self._searched = False
        self._numbered = 0

    def parameter(self, place: int) -> Tensor:
        """The parameter at a place in `layout`; an empty one if it is gone."""
        parameter = self.homes[place].parameter()
        return _ABSENT if parameter is None else parameter

    def parameters(self) -> list[Tensor]:
        """All of them, in the order of `layout`."""
        return [_ABSENT if p is None else p for p in map(Home.parameter, self.homes)]

    def in_graph(self, place: int) -> Tensor:
        """The parameter as autograd knows it."""
        fsdp = self.homes[place].fsdp
        parameter = self.parameter(place) if fsdp is None else sharding.gathered(fsdp())
        return _ABSENT if parameter is None else parameter

    def accelerators(self) -> list[torch.device]:
        """The devices other than the CPU that the parameters lie on, the first one's first."""
        stride = len(self.homes) // _DEVICES_SAMPLED + 1
        places = [*range(len(self.homes))[::stride], *range(len(self.homes))[-1:]]
        found = dict.fromkeys(self.parameter(place).device for place in places)
        return [where for where in found if where.type not in ("cpu", "meta")]

    def exchanges_activations(self) -> bool:
        """Whether the forward pass is known to take in values that other ranks have computed."""
        spread = map(sharding.is_distributed, map(self.in_graph, range(len(self.homes))))
        return any(spread) or "SyncBatchNorm" in self.layout.kinds

    def update(self) -> bool:
        """Take in changes to the models, and say whether there were any."""
        if self._version == self._models.version:
            return False
        found = list(parameters_in(self._models.walk()))
        self.homes = [home for _, home, _ in found]
        several = len({part.label for part, _, _ in found}) > 1
        names = (f"{p.name}." * bool(p.plain_path or several) + h.attribute for p, h, _ in found)
        parameters = [parameter for *_, parameter in found]
        lazy = list(map(nn.parameter.is_lazy, parameters))
        parts, group = sharding.ranks_of(parameters)
        self.layout = Layout(
            PARAMETERS,
            vitals.columns_of_parts(self._columns) if parts > 1 else self._columns,
            tuple(names),
            tuple(sharding.class_name(part.module) for part, _, _ in found),
            tuple(0 if later else p.numel() for later, p in zip(lazy, parameters, strict=True)),
            tuple(map(sharding.label, parameters)) if parts > 1 else (),
            parts,
            group,
        )
        columns = vitals.columns_of_parts(STEP_LAYOUT.columns)
        of_parts = Layout(vitals.STEPS, columns, parts=parts, group=group)
        self.step_layout = of_parts if parts > 1 else STEP_LAYOUT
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
            known = self._holders[optimizer] = Holder(
                weakref.ref(optimizer), places, groups, number
            )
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
            for optimizer in census.instances(Optimizer):
                self.holder(optimizer)
        return frozenset().union(*(self.holder(o).places for o in list(self._holders)))
