"""Histograms against counting value by value."""

import math
import sys
from bisect import bisect_right
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.proto import parse_event
from smdebug_lite.storage.tensorboard import histogram
from smdebug_lite.trials import create_trial

POSITIVE = [edge for k in range(999) if (edge := 1e-12 * 1.1**k) < 1e20]
EDGES = [*(-edge for edge in reversed(POSITIVE)), 0, *POSITIVE]
DTYPES = ["bool", "int8", "uint64", "int64", "float16", "float32", "float64"]


def check(array, numbers):
    before = array.tobytes()
    fields, not_finite = histogram(array)
    finite = [float(number) for number in numbers if math.isfinite(number)]
    assert not_finite == array.size - len(finite) and array.tobytes() == before
    if not finite:
        assert fields is None
        return
    assert (fields["min"], fields["max"], fields["num"]) == (min(finite), max(finite), len(finite))
    if max(map(abs, finite)) < 1e150:
        assert abs(fields["sum"] - math.fsum(finite)) <= 1e-12 * math.fsum(map(abs, finite))
        assert fields["sum_squares"] == pytest.approx(math.fsum(n * n for n in finite), rel=1e-12)
    counts = Counter(bisect_right(EDGES, number) for number in finite)
    buckets = range(max(min(counts) - 1, 0), max(counts) + 1)
    assert fields["bucket"] == [counts[bucket] for bucket in buckets]
    limits = [*EDGES, sys.float_info.max][buckets.start : buckets.stop]
    np.testing.assert_allclose(fields["bucket_limit"], limits, rtol=1e-12)


@given(arrays(st.sampled_from(DTYPES), st.sampled_from([(), (0,), (5,), (3, 4)])))
def test_any_array(array):
    check(array.T, array.reshape(-1).tolist())


def test_more_values_than_one_chunk():
    array = np.random.default_rng(0).normal(size=270_000).astype(np.float32)
    array[:140_000:2], array[5], array[-1] = np.nan, -np.inf, np.inf
    check(array, array.tolist())


def test_extremes():
    for numbers in ([math.nan] * 3, [0.0, -0.0], [-sys.float_info.max, sys.float_info.max, 5e-324]):
        check(np.array(numbers), numbers)
    check(np.array([3 + 4j, -1j, complex("nan")], np.complex64), [5, 1, math.nan])


def test_it_counts_as_smdebug_did(smdebug_run):
    run = smdebug_run("keras_fit")
    (path,) = run.glob("tensorboard/TRAIN/000000000002_*")
    with open(path, "rb") as file:
        events = [parse_event(record[12:-4]) for record in tfrecord.read_records(file)]
    by_tag = {value.tag: value.histo for event in events for value in event.summary.value}
    theirs = by_tag["weights/hidden/weights/hidden/kernel_0"]
    ours, _ = histogram(create_trial(run).tensor("hidden/weights/hidden/kernel:0").value(2))
    assert ours["bucket"] == list(theirs.bucket)
    assert ours["bucket_limit"] == pytest.approx(list(theirs.bucket_limit))
