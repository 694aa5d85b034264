"""Whether two arrays agree, and if not, by how much. Temporary arrays stay small."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smdebug_lite.exceptions import SMDebugValueError

# Wide enough for sums that are taken in another order.
RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}

# A tensor that should be zero, such as the gradient of a bias before a batch norm, holds the
# rounding errors of larger numbers. So none counts as smaller than this.
LEAST_SCALE = 1e-3
# From here on a value is taken for a mask's, which says nothing of the others' size.
_MASKED = 1e4

_FLOAT32 = struct.Struct("<f")
_PRECISIONS = {"e": "float16", "f": "float32", "F": "float32", "d": "float64", "D": "float64"}
_FIRST_CHUNK, _CHUNK = 1 << 12, 1 << 16
_SAMPLE = 1024


@dataclass(frozen=True)
class Tolerance:
    """Values agree if |a - b| <= atol + rtol * max(|a|, |b|). None is a default that suits them."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            usable = isinstance(value, int | float | np.floating) and 0 <= value < math.inf
            if value is not None and not usable:
                raise SMDebugValueError(
                    f"{name} must be a finite number of 0 or more, such as 1e-5, not {value!r:.80}."
                )

    def limits(self, precision: str | None, scale: Any) -> tuple[float, Any]:
        """rtol and atol for values of about the size `scale`. Whole numbers have no precision."""
        if precision is None:
            return 0.0, 0.0
        rtol = RTOL[precision] if self.rtol is None else self.rtol
        return rtol, rtol * scale if self.atol is None else self.atol


@dataclass
class Gap:
    """How two values differ: in shape, or in `count` of their `size` elements.

    `index`, `a` and `b` are those of the largest difference. `relative` is the norm of the
    difference over the larger of the two norms. `factor` is set if B is a multiple of A.
    """

    shape_a: tuple[int, ...] = ()
    shape_b: tuple[int, ...] = ()
    count: int | None = None
    size: int | None = None
    index: tuple[int, ...] | None = None
    a: Any = None
    b: Any = None
    largest: float | None = None
    relative: float | None = None
    factor: float | None = None
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def in_shape(self) -> bool:
        """Whether the shapes differ, so that no elements were compared."""
        return self.count is None

    @property
    def is_slight(self) -> bool:
        """Whether ten times the tolerance would have let it pass."""
        if self.largest is None or not math.isfinite(self.largest):
            return False
        return self.largest < 10 * (self.atol + self.rtol * max(abs(self.a), abs(self.b)))

    def __str__(self) -> str:
        if self.in_shape:
            return f"Its shape is {self.shape_a} in A and {self.shape_b} in B."
        values = "{} in A and {} in B".format(*told_apart(self.a, self.b))
        by = f" by {self.largest:.3g}" if self.largest and math.isfinite(self.largest) else ""
        if self.size == 1:
            return f"It differs{by}: {values}."
        where = f"at {list(self.index or ())}: {values}"
        text = f"{self.count:,} of {self.size:,} elements differ{'s' * (self.count == 1)}, "
        text += f"most{by} {where}." if self.count != 1 and by else f"{by} {where}.".lstrip()
        if self.factor is not None:
            return f"{text} Throughout, B is {self.factor:.4g} times A."
        if self.relative:
            return f"{text} The difference has {100 * self.relative:.3g}% of the tensor's norm."
        return text


def told_apart(a: Any, b: Any) -> tuple[str, str]:
    """Two values, with as many digits as it takes to see the difference."""
    if isinstance(a, float | complex) and isinstance(b, float | complex):
        digits = next((n for n in range(5, 17) if f"{a:.{n - 1}g}" != f"{b:.{n - 1}g}"), 17)
        return f"{a:.{digits}g}", f"{b:.{digits}g}"
    return f"{a!r:.60}", f"{b!r:.60}"


def same_shape(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """A single number is stored with the shape () or (1,), as it came."""
    return a == b or {a, b} == {(), (1,)}


def precision_of(*arrays: np.ndarray) -> str | None:
    """The coarsest floating-point type among the arrays', if any."""
    kinds = [_PRECISIONS[x.dtype.char] for x in arrays if x.dtype.char in _PRECISIONS]
    kinds += ["bfloat16" for x in arrays if x.dtype.char == "f" and _was_bfloat16(x)]
    return max(kinds, key=RTOL.__getitem__, default=None)


def scale_of(*arrays: np.ndarray) -> float:
    """The typical size of the elements that are not zero; the smaller, of several arrays."""
    scales = []
    for array in arrays:
        sizes = np.abs(_wide(_sample(array)))
        sizes = sizes[sizes < _MASKED]
        scales.append(float(sizes.sum()) / max(int(np.count_nonzero(sizes)), 1))
    return min(scales)


def unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements are not the same. NaN is the same as NaN."""
    differing = a != b
    return differing & ((a == a) | (b == b)) if differing.any() else differing


def beyond(a: np.ndarray, b: np.ndarray, rtol: float, atol: Any) -> np.ndarray:
    """Which elements differ by more than the tolerance. An infinity agrees only with itself."""
    with np.errstate(all="ignore"):
        a, b = _wide(a), _wide(b)
        distance = np.abs(a - b)
        close = distance <= atol + rtol * np.maximum(np.abs(a), np.abs(b))
        return unequal(a, b) & ~(close & np.isfinite(distance))


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are the same, in shape and in every element."""
    if not same_shape(a.shape, b.shape) or _is_text(a) != _is_text(b):
        return False
    for _, x, y in _chunks(a, b):
        if (differing := x != y).any():
            first = differing.argmax()
            if x[first] == x[first] or unequal(x, y).any():
                return False
    return True


def compare(
    a: np.ndarray,
    b: np.ndarray,
    tolerance: Tolerance,
    scale: float | None = None,
    precision: str | None = None,
    in_full: bool = True,
) -> Gap | None:
    """How two arrays differ; None if they agree. `scale` and `precision` default to their own.

    Unless `in_full`, the gap only says that they do.
    """
    if not same_shape(a.shape, b.shape):
        return Gap(a.shape, b.shape)
    limits = None
    if _is_text(a) or _is_text(b):
        a, b = a.astype(object), b.astype(object)
    elif precision := precision or precision_of(a, b):
        scale = max(scale_of(a, b), LEAST_SCALE) if scale is None else scale
        limits = tolerance.limits(precision, scale)
    if in_full:
        return _measure(a, b, limits)
    return next((Gap(a.shape, b.shape, len(p), a.size) for p, _, _ in _beyond(a, b, limits)), None)


def _beyond(
    a: np.ndarray, b: np.ndarray, limits: tuple[float, float] | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Chunk by chunk, the places and values that differ. Without `limits`, all must be equal."""
    for start, x, y in _chunks(a, b):
        if limits and _surely_close(x, y, limits[1]):
            continue
        if (places := np.flatnonzero(beyond(x, y, *limits) if limits else x != y)).size:
            yield start + places, x[places], y[places]


def _measure(a: np.ndarray, b: np.ndarray, limits: tuple[float, float] | None) -> Gap | None:
    count, worst, largest = 0, 0, -1.0
    for places, x, y in _beyond(a, b, limits):
        count += places.size
        distances = np.zeros(1)
        if not _is_text(a):
            with np.errstate(all="ignore"):
                distances = np.abs(_wide(x) - _wide(y))
            distances[np.isnan(distances)] = math.inf
        if distances.max() > largest:
            worst, largest = int(places[distances.argmax()]), float(distances.max())
    if not count:
        return None
    index = tuple(map(int, np.unravel_index(worst, a.shape))) if a.ndim else ()
    gap = Gap(a.shape, b.shape, count, a.size, index, a.item(worst), b.item(worst))
    gap.largest = None if _is_text(a) else largest
    if limits:
        gap.rtol, gap.atol = limits[0], float(limits[1])
        gap.relative, gap.factor = _overall(a, b)
    return gap


def _surely_close(a: np.ndarray, b: np.ndarray, atol: float) -> bool:
    """The quick way through runs that differ by rounding alone."""
    with np.errstate(all="ignore"):
        return a.dtype == b.dtype and a.itemsize > 2 and float(np.abs(a - b).max()) < 0.999 * atol


def _overall(a: np.ndarray, b: np.ndarray) -> tuple[float | None, float | None]:
    """`Gap.relative` and `Gap.factor`."""
    sums, filled = np.zeros(4), 0
    with np.errstate(all="ignore"):
        for _, x, y in _chunks(a, b):
            x, y = _wide(x), _wide(y)
            sums += [np.vdot(p, q).real for p, q in ((x, x), (y, y), (x, y), (x - y, x - y))]
            filled += int(np.count_nonzero(x))
        aa, bb, ab, dd = sums
        relative, cosine = np.sqrt(dd / max(aa, bb)), ab / np.sqrt(aa) / np.sqrt(bb)
    if not np.isfinite(relative):
        return None, None
    # A factor must explain nearly all of the difference, and of more than a few numbers.
    is_multiple = filled > 2 and 1 - cosine**2 < 1e-6 * relative**2
    return float(relative), float(ab / aa) if is_multiple else None


def _chunks(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    a, b = a.reshape(-1), b.reshape(-1)
    start, length = 0, _FIRST_CHUNK  # Most differences show at once.
    while start < a.size:
        yield start, a[start : start + length], b[start : start + length]
        start, length = start + length, _CHUNK


def _sample(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: (array.size // _SAMPLE) | 1]


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biufc"


def _was_bfloat16(array: np.ndarray) -> bool:
    """It is stored as float32. Whole numbers and fractions such as 0.25 prove nothing."""
    if not array.size or _FLOAT32.pack(array.item(array.size // 2))[:2] != b"\0\0":
        return False
    sample = np.ascontiguousarray(_sample(array))
    bits = sample.view(np.uint32)
    if (bits & 0xFFFF).any():
        return False
    return bool(((bits & 0x70000 != 0) & (sample != np.rint(sample)) & (sample == sample)).any())
