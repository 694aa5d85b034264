"""Comparing two arrays, against plain Python."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.diff.values import Tolerance, are_equal, compare, precision_of
from smdebug_lite.exceptions import SMDebugValueError
from tests.diff.written import f32

NUMBERS = st.floats(width=32) | st.sampled_from([0.0, 1.0, 1.0009765625, math.nan, math.inf])
LIMITS = st.sampled_from([0.0, 1e-6, 1e-3, 0.5])
DEFAULT = Tolerance()


def agree(x, y, rtol, atol):
    if not (math.isfinite(x) and math.isfinite(y)):
        return x == y or (math.isnan(x) and math.isnan(y))
    return abs(x - y) <= atol + rtol * max(abs(x), abs(y))


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=12), LIMITS, LIMITS)
def test_the_elements_that_differ_are_counted(pairs, rtol, atol):
    a, b = (f32(*column) for column in zip(*pairs, strict=True))
    wrong = [n for n, pair in enumerate(pairs) if not agree(*pair, rtol, atol)]
    gap = compare(a, b, Tolerance(rtol, atol))
    assert (gap.count if gap else 0) == len(wrong)
    assert are_equal(a, b) == all(agree(*pair, 0, 0) for pair in pairs)
    if gap:
        distances = {n: abs(pairs[n][0] - pairs[n][1]) for n in wrong}
        distances = {n: math.inf if math.isnan(d) else d for n, d in distances.items()}
        assert gap.largest == distances[gap.index[0]] == max(distances.values())
        assert str(gap).endswith(".")


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=12))
def test_the_verdict_is_the_same_both_ways(pairs):
    a, b = (f32(*column) for column in zip(*pairs, strict=True))
    there, back = compare(a, b, DEFAULT), compare(b, a, DEFAULT)
    assert (there and there.count) == (back and back.count)
    assert compare(a, a.copy(), DEFAULT) is None


def test_a_difference_is_placed_in_a_large_array():
    a = np.random.default_rng(0).standard_normal((700, 300), np.float32)
    b = a.copy()
    b[1, 2] += 0.5
    b[650, 7] += 2
    gap = compare(a, b, DEFAULT)
    assert (gap.count, gap.index, gap.factor) == (2, (650, 7), None)
    assert gap.relative == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [("float64", 1e-10, 1e-8), ("float32", 1e-5, 1e-3), ("float16", 1e-3, 5e-2)],
)
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_the_default_suits_the_dtype_and_the_size(dtype, passes, fails, size):
    a = np.linspace(-size, size, 101)
    near, far = ((a + size * error).astype(dtype) for error in (passes, fails))
    assert compare(a.astype(dtype), near, DEFAULT) is None
    assert compare(a.astype(dtype), far, DEFAULT).count == 101


def test_a_mask_does_not_widen_the_tolerance():
    assert compare(f32(-1e9, -1e9, 0.3), f32(-1e9, -1e9, 0.31), DEFAULT).index == (2,)


def test_whole_numbers_and_text_must_be_equal():
    assert compare(np.array([2**60]), np.array([2**60 + 1]), Tolerance(0.5, 5)).count == 1
    assert compare(np.array([1, 2], np.int32), np.array([1, 2]), DEFAULT) is None
    assert compare(np.array([True, True]), np.array([True, False]), DEFAULT).index == (1,)
    assert "'b' in A and 'c' in B" in str(
        compare(np.array(["a", "b"]), np.array(["a", "c"]), DEFAULT)
    )
    assert compare(np.array(["1"]), np.array([1.0]), DEFAULT).count == 1


def test_odd_arrays():
    assert compare(np.array([1j]), np.array([-1j]), DEFAULT).largest == 2
    assert compare(np.zeros((0, 3)), np.zeros((0, 3)), DEFAULT) is None
    assert compare(np.array(2.0), np.array([2.0]), DEFAULT) is None
    assert compare(np.zeros((2, 3)), np.zeros((3, 2)), DEFAULT).in_shape


def test_round_numbers_are_not_taken_for_bfloat16():
    assert precision_of(f32(0, 0.25, 201, 255)) == "float32"
    assert precision_of(f32(0.333984375, 1)) == "bfloat16"


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1e-3"])
def test_a_bad_tolerance_is_refused(value):
    with pytest.raises(SMDebugValueError, match="rtol must be a finite number"):
        Tolerance(rtol=value)
