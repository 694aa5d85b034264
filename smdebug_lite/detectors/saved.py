"""One tensor at one step, as all rules share it: read once, on request, and never changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.reductions import reduce_array
from smdebug_lite.exceptions import DamagedRecord, StepUnavailable, TensorUnavailableForStep
from smdebug_lite.trials import Tensor
from smdebug_lite.trials.steps import Part

# `Saved.squares` and `Saved.total` are sums in the tensor's own precision, over blocks this long.
_BLOCK = 1 << 17
# So their error stays well below this share of the summed magnitudes.
ROUGHNESS = 0.01

_FIRST_PIECE = 1 << 10
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_TRAINING = (ModeKeys.TRAIN, ModeKeys.GLOBAL)


class Saved:
    """A rule may keep one of these beyond its step, at the cost of the value's memory."""

    __slots__ = ("_flat", "_part", "_squares", "_tensor", "_value", "at", "name", "worker")

    def __init__(
        self, name: str, worker: str, at: StepId, tensor: Tensor | None, part: Part | None
    ) -> None:
        self.name, self.worker, self.at = name, worker, at
        self._tensor, self._part = tensor, part
        self._value: np.ndarray | None = None
        self._flat: np.ndarray | None = None
        self._squares: float | None = None

    @classmethod
    def of_value(cls, name: str, worker: str, at: StepId, value: np.ndarray) -> Saved:
        """One whose value is at hand."""
        saved = cls(name, worker, at, None, None)
        saved._value = value
        return saved

    @property
    def key(self) -> tuple[str, str]:
        """What stays the same from step to step."""
        return self.worker, self.name

    @property
    def in_training(self) -> bool:
        """Whether its step is one of training, as all are where no mode is set."""
        return self.at.mode in _TRAINING

    @property
    def marks(self) -> tuple[str, ...]:
        """What the hook noted about its step."""
        return self._part.marks if self._part else ()

    @property
    def value(self) -> np.ndarray | None:
        """Its value, unless only reductions or its shape were saved."""
        if self._value is None and self._tensor and self._part and self._part.has_value(self.name):
            self._value = self._ask(self._tensor.value)
        return self._value

    @property
    def flat(self) -> np.ndarray | None:
        """Its numbers in a row, as float32 or float64; of complex ones the magnitudes.

        None if its value was not saved, is empty or is text.
        """
        if self._flat is None and (value := self.value) is not None and value.size:
            if value.dtype in _FLOATS:
                self._flat = value.reshape(-1)
            elif value.dtype.kind in "biufc":
                real = np.abs(value) if value.dtype.kind == "c" else value
                self._flat = real.reshape(-1).astype(_FLOATS[value.itemsize > 2])
        return self._flat

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if that or its value was saved."""
        if self._part and self.name in self._part.shards:
            return self._part.shards[self.name].shape
        if self._part and self.name in self._part.shapes:
            return self._part.shapes[self.name]
        return None if self.value is None else self.value.shape

    def stored(self, op: str, absolute: bool = False) -> float | None:
        """A reduction that was saved. Reads no value."""
        if self._part is None or self._tensor is None:
            return None
        have = self._part.names.reductions.get(self.name, ())
        if (op, absolute) not in have and not (op in ("l1", "l2") and (op, not absolute) in have):
            return None
        value = self._ask(self._tensor.reduction_value, op, abs=absolute)
        return float(abs(value) if value.dtype.kind == "c" else value.reshape(()))

    def exact(self, op: str, absolute: bool = False) -> float | None:
        """A reduction as it was saved, or else from the value in double precision."""
        stored = self.stored(op, absolute)
        if stored is not None or (flat := self.flat) is None:
            return stored
        if flat.size == 1 and op == "mean":
            return abs(flat.item()) if absolute else flat.item()
        return float(reduce_array(flat, (op, absolute)))

    def _ask(self, query: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Of a sharded tensor, the whole. To a rule, what is gone counts as damaged."""
        whole = self._part is not None and self.name in self._part.shards
        try:
            return query(self.at.step, *args, worker=None if whole else self.worker, **options)
        except (StepUnavailable, TensorUnavailableForStep) as error:
            raise DamagedRecord(str(error)) from None

    # Most tensors are healthy by a wide margin. These show that at a fraction of the cost of
    # `exact`, and a rule turns to that whenever they leave doubt.

    def squares(self) -> float:
        """Roughly the sum of squares. It may overflow or underflow; it is NaN without a value."""
        if self._squares is None:
            if (flat := self.flat) is None:
                self._squares = math.nan
            elif flat.size <= _BLOCK:
                self._squares = float(flat.dot(flat))
            else:
                self._squares = sum(float(block.dot(block)) for block in _blocks(flat))
        return self._squares

    def total(self) -> float:
        """Roughly the sum; NaN without a value."""
        if (flat := self.flat) is None:
            return math.nan
        ones = _ones(flat.dtype)
        if flat.size <= _BLOCK:
            return float(flat.dot(ones[: flat.size]))
        return sum(float(block.dot(ones[: block.size])) for block in _blocks(flat))


@cache
def _ones(dtype: np.dtype) -> np.ndarray:
    """A product with these is several times faster than NumPy's own sum."""
    return np.ones(_BLOCK, dtype)


def _blocks(flat: np.ndarray) -> Iterator[np.ndarray]:
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def pieces(size: int) -> Iterator[slice]:
    """Slices that cover `size` elements. They start short, for a search that may end early."""
    start, length = 0, _FIRST_PIECE
    while start < size:
        yield slice(start, start + length)
        start, length = start + length, min(4 * length, _BLOCK)
