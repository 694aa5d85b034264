"""Reductions of NumPy arrays, and the names under which they are stored."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from smdebug_lite.core.reduction_config import Reduction

_PREFIX = "smdebug/reductions/"
_CHUNK = 1 << 17  # Elements: bounds the float64 copies, and keeps them in the processor's cache.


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
    """One reduction of a non-empty numeric array, as a 0-d array, summed in double precision.

    Complex numbers have no order, so `min` and `max` go by their magnitude.
    """
    op, absolute = reduction
    kind = array.dtype.kind
    absolute = absolute or op in ("l1", "l2") or (kind == "c" and op in ("min", "max"))
    with np.errstate(all="ignore"):
        if kind in "biu" and op in ("min", "max") and not absolute:
            return np.asarray(getattr(array, op)())
        value = _reduce(array, op, absolute)
    if isinstance(value, complex):
        return np.array(value, np.complex128)
    return stored_form(float(value), wide=array.dtype.name not in ("float16", "float32"))


def _chunks(array: np.ndarray, absolute: bool) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK].astype(wide, copy=False)
        yield np.abs(chunk) if absolute else chunk


def _reduce(array: np.ndarray, op: str, absolute: bool) -> Any:
    if op in ("min", "max", "sum", "prod"):
        combine = getattr(np, op)
        return combine([combine(chunk) for chunk in _chunks(array, absolute)])
    if op == "l1":
        return _reduce(array, "sum", True)
    if op == "l2":
        return _root_of_squares(array, absolute, 0.0)
    mean = np.sum([np.sum(chunk / array.size) for chunk in _chunks(array, absolute)])
    if op == "mean":
        return mean
    deviation = _root_of_squares(array, absolute, mean) / math.sqrt(array.size)
    return deviation if op == "std" else deviation * deviation


def _root_of_squares(array: np.ndarray, absolute: bool, centre: Any) -> np.float64:
    """The Euclidean distance from `centre`, scaled so that no square overflows or underflows."""
    parts = []
    for chunk in _chunks(array, absolute):
        distance = np.abs(chunk - centre)
        scale = distance.max()
        if 0 < scale < math.inf:
            distance /= scale
            scale *= math.sqrt(np.square(distance, out=distance).sum())
        parts.append(scale)
    return np.float64(math.nan) if np.isnan(parts).any() else np.hypot.reduce(parts)
