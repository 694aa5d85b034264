"""Reductions of NumPy arrays: their stored names, and how those of a tensor's shards add up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.core.reduction_config import Reduction

_PREFIX = "smdebug/reductions/"
_CHUNK = 1 << 17  # Elements: bounds the float64 copies, and keeps them in the processor's cache.
_SHRINK = 2.0**-80  # Keeps any sum of finite float64 values finite.
_FACTORS = 512  # So many mantissas, each 0.5 or more, multiply without underflow.


def reduction_name(tensor_name: str, reduction: Reduction) -> str:
    """The name of the record that holds this reduction of this tensor."""
    op, absolute = reduction
    return f"{_PREFIX}{'abs_' * absolute}{op}/{tensor_name}"


def split_reduction_name(record_name: str) -> tuple[str, Reduction | None]:
    """The inverse of `reduction_name`. A plain tensor's name comes back with None."""
    if record_name.startswith(_PREFIX):
        op, _, tensor_name = record_name[len(_PREFIX) :].partition("/")
        if tensor_name:
            return tensor_name, (op.removeprefix("abs_"), op.startswith("abs_"))
    return record_name, None


def stored_form(value: float, wide: bool) -> np.ndarray:
    """A float tensor's reduction as it is stored: float32, unless `wide` or out of its range."""
    in_range = 1e-37 < abs(value) < 3e38 or value == 0 or not math.isfinite(value)
    return np.array(value, np.float32 if in_range and not wide else np.float64)


def reduce_array(array: np.ndarray, reduction: Reduction) -> np.ndarray:
    """One reduction of a non-empty numeric array, as a 0-d array, computed in double precision.

    For real numbers, no overflow or underflow on the way spoils a result that is itself in range.
    Complex numbers have no order, so `min` and `max` go by their magnitude.
    """
    op, absolute = reduction
    kind = array.dtype.kind
    ordering = op in ("min", "max")
    absolute = absolute or op in ("l1", "l2") or (kind == "c" and ordering)
    if kind in "biu" and ordering and not absolute:
        return np.asarray(getattr(array, op)())
    with np.errstate(all="ignore"):
        value = _reduce(array, op, absolute, 1.0)
        summed = op in ("sum", "mean", "std", "variance")
        if summed and array.itemsize >= 8 and not np.isfinite(value):
            value = _reduce(array, op, absolute, _SHRINK) / _SHRINK
        if op == "variance":
            value *= value
    if isinstance(value, complex):
        return np.array(value, np.complex128)
    return stored_form(float(value), wide=kind != "f" or array.itemsize > 4)


def _chunks(array: np.ndarray, absolute: bool, scale: float) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK].astype(wide, copy=False)
        chunk = chunk if scale == 1 else chunk * scale
        yield np.abs(chunk) if absolute else chunk


def _reduce(array: np.ndarray, op: str, absolute: bool, scale: float) -> Any:
    """Reduces the values times `scale`. For the variance it gives the root."""

    def chunks() -> Iterator[np.ndarray]:
        return _chunks(array, absolute, scale)

    if op in ("min", "max"):
        pick = np.minimum if op == "min" else np.maximum
        return reduce(pick, map(pick.reduce, chunks()))
    if op == "prod":
        return _product(chunks())
    # The squares of narrower numbers all fit a float64.
    careful = array.itemsize >= 8
    if op == "l2":
        return _root_of_squares(_chunks(array, False, scale), careful)
    total = sum(chunk.sum() for chunk in chunks())
    if op in ("sum", "l1"):
        return total
    mean = total / array.size
    if op == "mean":
        return mean
    if careful:  # Takes out the mean's rounding error, so that equal values have no spread at all.
        mean += sum((chunk - mean).sum() for chunk in chunks()) / array.size
    return _root_of_squares((chunk - mean for chunk in chunks()), careful) / math.sqrt(array.size)


def _root_of_squares(chunks: Iterable[np.ndarray], careful: bool) -> np.float64:
    """The Euclidean norm. `careful` scales it, so that no square overflows or underflows."""
    if not careful:
        return np.sqrt(sum(np.einsum("i,i->", chunk, chunk) for chunk in chunks))
    parts = []
    for chunk in map(np.abs, chunks):
        scale = chunk.max()
        if 0 < scale < math.inf:
            chunk /= scale
            scale *= math.sqrt(np.square(chunk, out=chunk).sum())
        parts.append(scale)
    return np.float64(math.nan) if np.isnan(parts).any() else np.hypot.reduce(parts)


def _product(chunks: Iterable[np.ndarray]) -> Any:
    """Mantissas and exponents go apart. Else many large factors and then a zero would give NaN."""
    mantissa, exponent = 1.0, 0
    for factors in chunks:
        if factors.dtype.kind == "c":
            mantissa *= factors.prod()
            continue
        factors = np.append(factors, mantissa)
        while True:
            factors, exponents = np.frexp(factors)
            exponent += int(exponents.sum(dtype=np.int64))
            if factors.size == 1:
                break
            factors = np.multiply.reduceat(factors, np.arange(0, factors.size, _FACTORS))
        mantissa = factors[0]
    return np.ldexp(mantissa, max(-9999, min(exponent, 9999))) if exponent else mantissa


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
