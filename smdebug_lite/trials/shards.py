"""Putting together a tensor of which each worker saved a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from smdebug_lite.core.reduction_config import Reduction
from smdebug_lite.core.reductions import merge, mergeable
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.trials.saved_steps import Part

# Gives a record from each of several parts, in order.
ReadEach = Callable[[list[Part], str], Iterable[np.ndarray]]


class Blocks:
    """The blocks of one tensor at one step, each once. They are known to tile the whole."""

    def __init__(self, name: str, first: Part, parts: Iterable[Part], read: ReadEach) -> None:
        self._name, self._read, self._step = name, read, first.at.step
        self._shape = first.shards[name].shape
        distinct: dict[object, Part] = {}
        for part in parts:
            shard = part.shards.get(name)
            if (
                shard
                and shard.elements
                and shard.shape == self._shape
                and name in part.names.tensors
            ):
                distinct.setdefault(shard, part)
        self._parts = list(distinct.values())
        self._shards = [part.shards[name] for part in self._parts]
        self._counts = [shard.elements for shard in self._shards]

    def missing(self) -> str:
        """A sentence, led by a space, if the blocks are not the whole; else nothing."""
        found, wanted = sum(self._counts), math.prod(self._shape)
        # Blocks lie on a grid: along each axis, one begins where the one before it ends.
        for axis, length in enumerate(self._shape):
            spans = sorted({(shard.offset[axis], shard.size[axis]) for shard in self._shards})
            ends = [0, *(offset + size for offset, size in spans)]
            if found != wanted or ends != [*(offset for offset, _ in spans), length]:
                return (
                    f" It is sharded, and the workers' blocks have {found} of its {wanted} "
                    "elements. Name a worker to read that one's block."
                )
        return ""

    def value(self) -> np.ndarray:
        """The whole tensor."""
        # Each element takes a byte of a record at least, so a false shape takes no memory.
        if any(p.bytes_of(self._name) < n for p, n in zip(self._parts, self._counts, strict=True)):
            raise self._misfit()
        whole = None
        for shard, block in zip(self._shards, self._read(self._parts, self._name), strict=True):
            whole = np.empty(self._shape, block.dtype) if whole is None else whole
            if block.shape != shard.size or block.dtype != whole.dtype:
                raise self._misfit()
            whole[shard.place] = block
        assert whole is not None
        return whole

    def reductions(self) -> list[Reduction]:
        """Those that the blocks' saved reductions give."""
        saved = [part.names.reductions.get(self._name, {}) for part in self._parts]
        return [r for r in saved[0] if all(n in own for n in mergeable([r]) for own in saved)]

    def reduction(self, reduction: Reduction) -> np.ndarray:
        """One of `reductions`."""
        return merge(reduction, self._counts, self._of_each)

    def _of_each(self, reduction: Reduction) -> np.ndarray:
        record = self._parts[0].names.reductions[self._name][reduction]
        values = list(self._read(self._parts, record))
        if any(value.size != 1 or value.dtype.kind not in "biufc" for value in values):
            raise self._misfit()
        return np.array([value.reshape(()) for value in values])

    def _misfit(self) -> DamagedRecord:
        return DamagedRecord(
            f"Cannot read {self._name!r} at step {self._step} because a worker's block is not "
            "what its index says."
        )
