"""A tensor of which each worker holds a block, and how the blocks' reductions add up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from smdebug_lite.core.reduction_config import Reduction
from smdebug_lite.core.reductions import reduce_array, stored_form


class Shard(NamedTuple):
    """A block of `size` that begins at `offset` in a tensor of `shape`. It may be empty."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def elements(self) -> int:
        """How many elements the block has."""
        return math.prod(self.size)

    @property
    def place(self) -> tuple[slice, ...]:
        """The block, as an index into the whole."""
        return tuple(slice(o, o + s) for o, s in zip(self.offset, self.size, strict=True))

    def fits(self) -> bool:
        """Whether the block lies within the whole."""
        return len(self.shape) == len(self.offset) == len(self.size) and all(
            o + s <= n or not self.elements for n, o, s in zip(*self, strict=True)
        )


def mergeable(reductions: Iterable[Reduction]) -> tuple[Reduction, ...]:
    """What a shard must save for these reductions of the whole: a spread needs the mean too."""
    wanted = tuple(reductions)
    means = (("mean", absolute) for op, absolute in wanted if op in ("std", "variance"))
    return tuple(dict.fromkeys((*wanted, *means)))


def merge(
    reduction: Reduction, counts: Sequence[int], of_shards: Callable[[Reduction], np.ndarray]
) -> np.ndarray:
    """A reduction of the whole. `of_shards` gives one of each block, and `counts` their sizes."""
    op, absolute = reduction
    values = of_shards(reduction)
    if op in ("min", "max"):
        return np.asarray(getattr(values, op)())
    if op in ("sum", "prod", "l1", "l2"):
        return reduce_array(values, (op, False))
    shares = np.array(counts) / sum(counts)
    with np.errstate(all="ignore"):
        if op == "mean":
            value = shares @ values
        else:  # The spread within the blocks, and that between them.
            means = of_shards(("mean", absolute))
            within = np.sqrt(values, dtype=np.float64) if op == "variance" else values
            spreads = np.concatenate([within, np.abs(means - shares @ means)])
            value = np.hypot.reduce(spreads * np.sqrt(np.tile(shares, 2)))
            value = value * value if op == "variance" else value
    if values.dtype.kind == "c":
        return np.array(value, np.complex128)
    return stored_form(float(value), wide=values.itemsize > 4)
