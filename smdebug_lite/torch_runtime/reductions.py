"""Reducing a float tensor where it lies, so that it need not be copied.

The tensor is read once, in chunks. Each chunk gives a few partial sums, and `combine` turns those
into the reductions. The results agree with `core.reductions`, which takes all other tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from smdebug_lite.core.reduction_config import Reduction
from smdebug_lite.core.reductions import stored_form

_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_CPU_CHUNK = 1 << 17  # Stays in the processor's cache from one operation to the next.
_DEVICE_CHUNK = 1 << 22  # Bounds the float64 copy at 32 MiB of device memory.

Columns = dict[str, np.ndarray]

# "spread" is the sum of squared distances from the chunk's own mean.
_PARTIALS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": torch.sum,
    "min": torch.amin,
    "max": torch.amax,
    "squares": lambda chunk: (chunk * chunk).sum(),  # torch.dot can lose the sixth digit.
    "spread": lambda chunk: torch.var(chunk, correction=0) * len(chunk),
}


def can_reduce(tensor: Tensor, reductions: tuple[Reduction, ...]) -> bool:
    """Whether this module applies. A product leaves even float64's range, so it needs a copy."""
    wants_product = any(op == "prod" for op, _ in reductions)
    return tensor.dtype in _NARROW_FLOATS and tensor.numel() > 0 and not wants_product


@cache
def partials_for(reductions: tuple[Reduction, ...], spread: str) -> tuple[str, ...]:
    """The partial sums needed. `spread` is what a variance comes from: "spread" or "squares"."""
    needed: list[str] = []
    for op, absolute in reductions:
        of = "abs_" * absolute
        needed += {
            "min": [f"{of}min"],
            "max": ["min", "max"] if absolute else ["max"],
            "sum": [f"{of}sum"],
            "mean": [f"{of}sum"],
            "l1": ["abs_sum"],
            "l2": ["squares"],
        }.get(op, [f"{of}sum", spread if spread == "squares" else of + spread])
    return tuple(dict.fromkeys(needed))


def _chunks(tensor: Tensor, size: int) -> Sequence[Tensor]:
    if not tensor.is_contiguous():  # In memory order, so that channels-last needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.reshape(-1)
    return flat.split(size) if len(flat) > size else (flat,)


def _table(tensor: Tensor, names: Sequence[str], size: int, dtype: torch.dtype) -> Tensor:
    """A row for each chunk and a column for each name, on the tensor's device."""
    steps = [(name.startswith("abs_"), _PARTIALS[name.removeprefix("abs_")]) for name in names]
    needs_absolute = any(absolute for absolute, _ in steps)
    cells = []
    for chunk in _chunks(tensor, size):
        chunk = chunk.to(dtype)
        magnitudes = chunk.abs() if needs_absolute else chunk
        cells += [compute(magnitudes if absolute else chunk) for absolute, compute in steps]
    return torch.stack(cells).view(-1, len(names))


def partials_on_device(tensor: Tensor, reductions: tuple[Reduction, ...]) -> Tensor:
    """The partial sums in float64, for `combine_from_device`. Never waits for the device."""
    return _table(tensor, partials_for(reductions, "spread"), _DEVICE_CHUNK, torch.float64)


def combine_from_device(
    table: np.ndarray, count: int, reductions: tuple[Reduction, ...]
) -> list[np.ndarray]:
    """The reductions of a tensor of `count` elements, from `partials_on_device`."""
    columns = dict(zip(partials_for(reductions, "spread"), table.T, strict=True))
    sizes = np.minimum(_DEVICE_CHUNK, count - _DEVICE_CHUNK * np.arange(len(table)))

    def variance(of: str) -> float:
        sums = columns[f"{of}sum"]
        between = sizes * np.square(sums / sizes - sums.sum() / count)
        return (columns[f"{of}spread"].sum() + between.sum()) / count

    return _combine(columns, count, reductions, variance)


def reduce_on_cpu(tensor: Tensor, reductions: tuple[Reduction, ...]) -> list[np.ndarray] | None:
    """The reductions from float32 sums of chunks, at the speed of memory.

    None where float32 would not give six digits: on overflow or underflow, and for a variance that
    is small beside the mean.
    """
    names = partials_for(reductions, "squares")
    table = np.array(_table(tensor, names, _CPU_CHUNK, torch.float32).tolist())
    if not np.isfinite(table).all():
        return None
    columns, count = dict(zip(names, table.T, strict=True)), tensor.numel()
    mean_square = columns["squares"].sum() / count if "squares" in columns else 1.0
    if mean_square < 1e-30:
        return None

    def variance(of: str) -> float:
        return mean_square - (columns[f"{of}sum"].sum() / count) ** 2

    spreads = {"abs_" * absolute for op, absolute in reductions if op in ("std", "variance")}
    if any(variance(of) < mean_square / 8 for of in spreads):
        return None
    return _combine(columns, count, reductions, variance)


def _combine(
    columns: Columns, count: int, reductions: Sequence[Reduction], variance: Callable[[str], float]
) -> list[np.ndarray]:
    def value(op: str, of: str) -> float:
        match op:
            case "min":
                return columns[f"{of}min"].min()
            case "max":
                highest = columns["max"].max()
                return np.maximum(abs(highest), abs(columns["min"].min())) if of else highest
            case "sum" | "mean":
                return columns[f"{of}sum"].sum() / (count if op == "mean" else 1)
            case "l1":
                return columns["abs_sum"].sum()
            case "l2":
                return math.sqrt(columns["squares"].sum())
        return variance(of) if op == "variance" else math.sqrt(variance(of))

    with np.errstate(all="ignore"):
        return [stored_form(float(value(op, "abs_" * a)), wide=False) for op, a in reductions]
