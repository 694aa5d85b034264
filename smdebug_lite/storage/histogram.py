"""Histograms with TensorBoard's usual buckets: edges at 0 and at ±1e-12 · 1.1^k below 1e20."""

from __future__ import annotations

from typing import Any

import numpy as np

_POSITIVE = 1e-12 * 1.1 ** np.arange(774)
_LIMITS = np.concatenate([-_POSITIVE[::-1], [0.0], _POSITIVE, [np.finfo(np.float64).max]])
_CHUNK = 1 << 17


def histogram(array: np.ndarray) -> tuple[dict[str, Any] | None, int]:
    """The fields of a Histogram message for the finite values, and how many values are not finite.

    There are no fields if no value is finite. Complex numbers count by their magnitude.
    """
    flat = array.reshape(-1)
    below = np.zeros(len(_LIMITS), np.int64)
    low, high, total, squares, count = np.inf, -np.inf, 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = _sorted_finite(flat[start : start + _CHUNK])
            if chunk.size:
                # Finding each edge among sorted values beats finding each value among the edges.
                below += chunk.searchsorted(_LIMITS)
                low, high, count = min(low, chunk[0]), max(high, chunk[-1]), count + chunk.size
                total += chunk.sum()
                squares += np.square(chunk, out=chunk).sum()
    if not count:
        return None, flat.size
    below[-1] = count
    counts = np.diff(below, prepend=0)
    used = np.flatnonzero(counts)
    kept = slice(max(used[0] - 1, 0), used[-1] + 1)  # One empty bucket gives the left edge.
    fields = {
        "min": float(low),
        "max": float(high),
        "num": count,
        "sum": float(total),
        "sum_squares": float(squares),
        "bucket_limit": _LIMITS[kept].tolist(),
        "bucket": counts[kept].tolist(),
    }
    return fields, flat.size - count


def _sorted_finite(chunk: np.ndarray) -> np.ndarray:
    if chunk.dtype.kind == "c":
        chunk = np.abs(chunk)
    chunk = chunk.astype(np.float32 if chunk.dtype in (np.float16, np.float32) else np.float64)
    chunk.sort()  # Puts NaN last.
    chunk = chunk.astype(np.float64, copy=False)
    return chunk[chunk.searchsorted(-np.inf, "right") : chunk.searchsorted(np.inf)]
