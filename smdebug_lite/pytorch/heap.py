"""Finding objects that a model has no link to: its optimizers and its compiled wrappers."""

from __future__ import annotations

import gc
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from smdebug_lite.pytorch import compiled


class Heap(NamedTuple):
    """What the process holds at one moment. Keep it no longer than that."""

    optimizers: list[Optimizer]
    wrappers: list[nn.Module]

    @classmethod
    def search(cls) -> Heap:
        """Takes tens of milliseconds, so ask for both at once."""
        kinds: list[type] = [Optimizer]
        for kind in kinds:
            kinds.extend(kind.__subclasses__())
        wrapper = compiled.wrapper_class()
        found = gc.get_referrers(*kinds, *[wrapper] * bool(wrapper))
        return cls(
            [obj for obj in found if issubclass(type(obj), Optimizer)],
            [obj for obj in found if type(obj) is wrapper],
        )

    def wrappers_of(self, module: nn.Module) -> list[nn.Module]:
        """What torch.compile has made of `module`, or of DDP around it."""
        inner = ((w, vars(w).get("_modules", {}).get(compiled.WRAPPED)) for w in self.wrappers)
        return [w for w, own in inner if own is not None and module in (own, compiled.replica(own))]
