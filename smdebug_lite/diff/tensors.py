"""The saved tensors of two runs, pair by pair in the order of execution, read on request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from smdebug_lite.core.reduction_config import Reduction
from smdebug_lite.core.reductions import reduce_array
from smdebug_lite.diff import values
from smdebug_lite.diff.names import Pairing
from smdebug_lite.diff.order import Stage, is_learning_rate
from smdebug_lite.diff.results import Place
from smdebug_lite.diff.sides import Side, mode_and_step
from smdebug_lite.diff.tracks import Position
from smdebug_lite.diff.values import LEAST_SCALE, Gap, Tolerance
from smdebug_lite.trials import Tensor
from smdebug_lite.trials.saved_steps import Part

_NORMS = ("l1", "l2")
# smdebug's are the sample's in PyTorch, and matrix norms in TensorFlow.
_OF_TORCH, _OF_TENSORFLOW = ("std", "variance"), _NORMS
# Which figures show how large the numbers are that went into one where they may cancel.
_SIZES = {"mean": ("std", "min", "max", "mean"), "sum": ("l1", "l2", "sum", "std", "min", "max")}


class Half(NamedTuple):
    """One run's tensor at a step. `worker` is None for the whole of it."""

    side: Side
    name: str
    part: Part
    worker: str | None

    @property
    def tensor(self) -> Tensor:
        """Its reader."""
        return Tensor(self.name, self.side.run)

    @property
    def lists_shape(self) -> bool:
        """Whether the index has its shape."""
        return self.name in self.part.shapes or self.name in self.part.shards

    def value(self) -> np.ndarray | None:
        """Its value, if that was saved."""
        if not self.part.has_value(self.name):
            return None
        return self.tensor.value(self.part.at.step, worker=self.worker)

    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if that or its value was saved."""
        if not (self.lists_shape or self.part.has_value(self.name)):
            return None
        return self.tensor.shape(self.part.at.step, worker=self.worker)

    def reductions(self) -> dict[Reduction, np.ndarray]:
        """Its saved reductions. A norm is the same with or without the signs."""
        saved = self.tensor.reduction_values(self.part.at.step, worker=self.worker)
        return {(op, absolute and op not in _NORMS): v for (op, absolute), v in saved.items()}

    def foreign_operations(self) -> tuple[str, ...]:
        """The reductions that smdebug, if it wrote these, defines in another way."""
        if self.part.sealed or self.name not in self.part.names.reductions:
            return ()
        is_torch = self.side.roots or self.side.parse(self.name).after.startswith("_")
        return _OF_TORCH if is_torch else _OF_TENSORFLOW

    def bytes_of_content(self) -> int | None:
        """About how large its value is, by the index alone; None unless all of it is in `part`."""
        if self.name in self.part.shards or not self.part.has_value(self.name):
            return None
        return self.part.bytes_of(self.name) - len(self.name.encode(errors="replace"))


class Pair(NamedTuple):
    """A tensor that both runs saved at a step."""

    position: Position
    key: int
    a: Half
    b: Half

    def place(self, figure: str | None = None) -> Place:
        """Its place, or that of one of its reductions."""
        when, stage = mode_and_step(self.key), self.position[1].label
        return Place(self.a.name, self.b.name, *when, stage, "tensor", figure, self.a.worker)


class Outcome(NamedTuple):
    """What a pair gave. `figure` is the reduction that differs, or else one that is inexact."""

    gap: Gap | None = None
    equal: bool = True
    figure: str | None = None
    dtypes: tuple[str, str] | None = None


def pairs_of_step(
    a: Side, b: Side, pairing: Pairing, workers: list[str | None], step: int, key: int
) -> Iterator[Pair]:
    """The pairs of one of A's global steps. Scalars are left to their tracks."""
    listings = {part.names: part for part in a.parts(step).values()}
    ordered: dict[str, Stage] = {}
    for part in listings.values():
        ordered.update(a.in_order(part))
    rank = 0
    for name, stage in sorted(ordered.items(), key=lambda entry: entry[1]):
        other = pairing.tensors.get(name)
        if other is None or name in a.run.scalars or other in b.run.scalars:
            continue
        for worker in workers:
            own, theirs = (
                a.part_with(name, step, worker),
                b.part_with(other, b.saved_steps[key], worker),
            )
            if not (own and theirs):
                continue
            # Two runs need not cut a tensor in the same places.
            sharded = name in own.shards or other in theirs.shards
            worker, rank = None if sharded else worker, rank + 1
            halves = Half(a, name, own, worker), Half(b, other, theirs, worker)
            yield Pair((step, stage, rank), key, *halves)
            if sharded:
                break


def examine(pair: Pair, tolerance: Tolerance, in_full: bool) -> Outcome | None:
    """Read a pair and compare it. None if the two were not saved in any comparable form."""
    a, b = pair.a.value(), pair.b.value()
    if a is not None and b is not None:
        numbers = a.dtype.kind in "biufc" and b.dtype.kind in "biufc"
        dtypes = (a.dtype.name, b.dtype.name) if numbers and a.dtype != b.dtype else None
        if values.are_equal(a, b):
            return Outcome(dtypes=dtypes)
        scale = 0.0 if is_learning_rate(pair.a.name) else None
        return Outcome(values.compare(a, b, tolerance, scale, None, in_full), False, None, dtypes)
    shape_a, shape_b = (h.shape() if v is None else v.shape for h, v in ((pair.a, a), (pair.b, b)))
    if shape_a is not None and shape_b is not None and not values.same_shape(shape_a, shape_b):
        return Outcome(Gap(shape_a, shape_b), False)
    return _by_reductions(pair, a, b, tolerance)


def _by_reductions(
    pair: Pair, a: np.ndarray | None, b: np.ndarray | None, tolerance: Tolerance
) -> Outcome | None:
    """At most one of the two has its value, from which the other's reductions are worked out."""
    raw = a if b is None else b
    if raw is not None and not (raw.size and raw.dtype.kind in "biufc"):
        return None
    of_a = pair.a.reductions() if a is None else None
    of_b = pair.b.reductions() if b is None else None
    saved = {**(of_a or {}), **(of_b or {})}
    foreign = [
        half.foreign_operations() if v is None else () for half, v in ((pair.a, a), (pair.b, b))
    ]
    unlike = set(foreign[0]) ^ set(foreign[1])
    outcome = None
    for reduction in saved:
        op, absolute = reduction
        if op in unlike or any(own is not None and reduction not in own for own in (of_a, of_b)):
            continue
        x, y = (
            np.asarray(own[reduction]) if own else reduce_array(np.asarray(raw), reduction)
            for own in (of_a, of_b)
        )
        outcome = outcome or Outcome()
        if values.are_equal(x, y):
            continue
        figure, scale = f"{'abs ' * absolute}{op}", _scale(op, saved, raw)
        precision = values.precision_of(x, y, *([] if raw is None else [raw]))
        if raw is not None and precision:
            # The recorder added the numbers up in another order, which is no fault of the job's.
            own_error = Tolerance(values.RTOL[precision] / 100)
            if not values.compare(x, y, own_error, scale, precision):
                continue
        if gap := values.compare(x, y, tolerance, scale, precision):
            return Outcome(gap, False, figure)
        outcome = outcome if outcome.figure else Outcome(None, False, figure)
    return outcome


def _scale(op: str, saved: dict[Reduction, np.ndarray], raw: np.ndarray | None) -> float:
    """The size of the numbers behind a reduction, as far as rounding errors go by it."""
    if op == "variance":
        return LEAST_SCALE**2
    if raw is not None and op in _SIZES:
        size = max(values.scale_of(raw), LEAST_SCALE)
        return size * raw.size**0.5 if op == "sum" else size
    sizes = (abs(complex(v.item())) for (own, _), v in saved.items() if own in _SIZES.get(op, ()))
    return max([LEAST_SCALE, *filter(np.isfinite, sizes)])
