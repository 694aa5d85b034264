"""Reductions against exact arithmetic."""

import math
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

from smdebug_lite.core.records import as_array
from smdebug_lite.core.reductions import reduce_array, reduction_name, split_reduction_name

OPS = ("min", "max", "mean", "std", "variance", "sum", "prod", "l1", "l2")
REAL = ["bool", "float16", "float32", "float64"]
REAL += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
MAX = sys.float_info.max


def root(fraction):
    return Fraction((Decimal(fraction.numerator) / Decimal(fraction.denominator)).sqrt())


def exact(numbers):
    """For each operation: the true result, and the size that its rounding error goes by."""
    total, size = sum(numbers), sum(map(abs, numbers))
    mean = total / len(numbers)
    variance = sum((n - mean) ** 2 for n in numbers) / len(numbers)
    std = root(variance)
    noise = size if variance else 0  # Equal values have no spread at all.
    return {
        "min": (min(numbers), 0),
        "max": (max(numbers), 0),
        "sum": (total, size),
        "mean": (mean, size),
        "l1": (size, 0),
        "l2": (root(sum(n * n for n in numbers)), 0),
        "prod": (math.prod(numbers), 0),
        "std": (std, noise),
        "variance": (variance, noise * (std + noise / 10**15)),
    }


def check(array):
    numbers = [Fraction(number) for number in array.reshape(-1).tolist()]
    precision = Fraction(1, 10**7 if array.dtype.name in ("float16", "float32") else 10**13)
    for absolute in (False, True):
        for op, (true, size) in exact(list(map(abs, numbers)) if absolute else numbers).items():
            got = reduce_array(array, (op, absolute))
            slack = abs(true) * precision + Fraction(size) / 10**15 + Fraction(1, 10**323)
            assert got.shape == ()
            if np.isinf(got):
                assert (true if got > 0 else -true) + slack >= MAX, (op, absolute)
            else:
                assert abs(Fraction(got.item()) - true) <= slack, (op, absolute)


@pytest.mark.parametrize("dtype", REAL)
@settings(max_examples=40)
@given(data=st.data())
def test_finite_values(dtype, data):
    elements = from_dtype(np.dtype(dtype), allow_nan=False, allow_infinity=False)
    check(data.draw(arrays(dtype, st.sampled_from([(), (2,), (7,), (2, 3)]), elements=elements)).T)


@pytest.mark.parametrize(
    "array",
    [
        np.array([MAX, MAX, -MAX]),
        np.array([MAX, -MAX, -MAX] * 9),
        np.array([MAX] * 5),
        np.array([5e-324] * 4),
        np.array([3e-200, 4e-200]),
        np.array([1e200, 1e200, 0]),
        np.array([1e-200, 1e-200, 1e300, 1e300]),
        np.array([0.1] * 49),
        np.array([1.0] * 49, np.float32),
        np.array([3e38] * 9 + [0], np.float32),
        np.array([1e-45, 3e-45], np.float32),
        np.array([60000] * 9, np.float16),
        np.array([-128, 127], np.int8),
        np.array([-(2**63), 2**63 - 1], np.int64),
        np.array([2**64 - 1] * 3, np.uint64),
        np.array([1.5, -2], ">f8"),
    ],
)
def test_extreme_values(array):
    check(array)


def test_more_values_than_one_chunk():
    array = np.random.default_rng(0).normal(1000, 1, 300_000).astype(np.float32)
    numbers = array.tolist()
    mean = math.fsum(numbers) / len(numbers)
    wanted = {
        "min": min(numbers),
        "max": max(numbers),
        "mean": mean,
        "l2": math.hypot(*numbers),
        "variance": math.fsum((n - mean) ** 2 for n in numbers) / len(numbers),
    }
    for dtype, precision in ((np.float32, 1e-7), (np.float64, 1e-12)):
        got = {op: reduce_array(array.astype(dtype), (op, False)) for op in wanted}
        assert {value.dtype for value in got.values()} == {np.dtype(dtype)}
        assert got == pytest.approx(wanted, rel=precision)
    factors = np.repeat([2.0, 0.5, -3.0], [200_000, 200_000, 1])
    assert reduce_array(factors, ("prod", False)) == -3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_values_that_are_not_finite_show(dtype):
    for position in (0, -1):
        array = np.ones(140_000, dtype)
        array[position] = np.nan
        array[1], array[-2] = np.inf, np.inf
        assert all(np.isnan(reduce_array(array, (op, False))) for op in OPS)
    got = [reduce_array(np.array([1, -np.inf], dtype), (op, False)) for op in OPS]
    inf, nan = np.inf, np.nan
    np.testing.assert_array_equal(got, [-inf, 1, -inf, nan, nan, -inf, -inf, inf, inf])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(dtype):
    array = np.array([3 + 4j, -1], dtype)
    got = [reduce_array(array, (op, False)).item() for op in OPS]
    assert got == pytest.approx([1, 5, 1 + 2j, 8**0.5, 8, 2 + 4j, -3 - 4j, 6, 26**0.5])
    assert [reduce_array(array, (op, True)) for op in ("mean", "std", "prod")] == [3, 2, 5]


def test_the_input_is_left_alone():
    array = np.array([3.0, -4.0])
    array.flags.writeable = False
    assert [reduce_array(array, (op, True)) for op in OPS] == [3, 4, 3.5, 0.5, 0.25, 7, 12, 7, 5]


@given(st.text(min_size=1), st.sampled_from(OPS), st.booleans())
def test_names(name, op, absolute):
    stored = reduction_name(name, (op, absolute))
    assert stored == "/".join(["smdebug/reductions", f"abs_{op}" if absolute else op, name])
    assert split_reduction_name(stored) == (name, (op, absolute))
    assert split_reduction_name(f"gradient/{name}") == (f"gradient/{name}", None)


def test_bfloat16_is_widened_exactly():
    bits = np.array([0x3F80, 0xC049, 0x7F80, 0x0001], np.uint16).tobytes()
    assert as_array(bits, "bfloat16", (2, 2)).tolist() == [[1, -3.140625], [np.inf, 2.0**-133]]
