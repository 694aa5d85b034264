"""Blocks from several workers read as the tensor that one process would have saved."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smdebug_lite.core.reductions import Shard, mergeable, reduce_array, reduction_name
from smdebug_lite.exceptions import DamagedRecord, StepNotYetAvailable, TensorUnavailableForStep
from smdebug_lite.rules import Status, check
from smdebug_lite.trials import create_trial
from tests.trials.runs import Worker

EXPECTED = {
    ("min", False): np.min,
    ("max", True): lambda x: np.abs(x).max(),
    ("std", False): np.std,
    ("variance", True): lambda x: np.abs(x).var(),
    ("sum", False): np.sum,
    ("prod", False): np.prod,
    ("l1", False): lambda x: np.abs(x).sum(),
    ("l2", False): np.linalg.norm,
}


def shards_of(shape, *cuts):
    edges = [itertools.pairwise([0, *sorted(own), n]) for own, n in zip(cuts, shape, strict=True)]
    return [
        Shard(shape, tuple(a for a, _ in spans), tuple(b - a for a, b in spans))
        for spans in itertools.product(*edges)
    ]


def write(folder, whole, shards, reductions=(), of=None):
    workers = [Worker(folder, rank, of or len(shards)) for rank in range(len(shards))]
    for worker, shard in zip(workers, shards, strict=True):
        block = whole[shard.place]
        tensors = {
            reduction_name("weight", r): reduce_array(block, r) for r in reductions if block.size
        }
        tensors = tensors or ({"weight": block} if block.size else {})
        worker.step(0, tensors, shards={"weight": shard})
    return workers


def finished(folder, *arguments):
    for worker in write(folder, *arguments):
        worker.close()
    return create_trial(folder).tensor("weight")


@settings(max_examples=25)
@given(
    rows=st.lists(st.integers(0, 5), max_size=2),
    columns=st.lists(st.integers(0, 3), max_size=1),
    replicas=st.integers(1, 2),
    mean=st.sampled_from([0, 100]),
)
def test_any_grid_of_blocks_is_the_whole(tmp_path_factory, rows, columns, replicas, mean):
    whole = np.random.default_rng(0).normal(mean, 1, (5, 3))
    shards = shards_of(whole.shape, rows, columns) * replicas
    raw = finished(tmp_path_factory.mktemp("raw"), whole, shards)
    reduced = finished(tmp_path_factory.mktemp("reduced"), whole, shards, mergeable(EXPECTED))
    assert raw.shape(0) == reduced.shape(0) == (5, 3)
    for value in (raw.value(0), raw.values()[0], raw.history()[0].value):
        np.testing.assert_array_equal(value, whole)
    for (op, absolute), compute in EXPECTED.items():
        expected = pytest.approx(compute(whole), rel=1e-9)
        assert raw.reduction_value(0, op, abs=absolute) == expected
        assert reduced.reduction_value(0, op, abs=absolute) == expected
        assert reduced.reduction_values(0)[op, absolute] == expected


def test_a_missing_block_is_never_passed_off_as_the_whole(tmp_path):
    whole = np.arange(6.0)
    workers = write(tmp_path, whole, shards_of((6,), [2, 4])[:2], of=3)
    tensor = create_trial(tmp_path).tensor("weight")
    with pytest.raises(StepNotYetAvailable):
        tensor.value(0)
    for worker in (*workers, Worker(tmp_path, 2, 3)):
        worker.close()
    with pytest.raises(TensorUnavailableForStep, match="4 of its 6 elements"):
        tensor.reduction_value(0, "l2")
    assert tensor.value(0, worker="worker_1").tolist() == [2, 3]


def test_overlapping_blocks_do_not_pass_for_the_whole(tmp_path):
    shards = [Shard((4,), (0,), (2,)), Shard((4,), (1,), (2,))]
    with pytest.raises(TensorUnavailableForStep, match="sharded"):
        finished(tmp_path, np.arange(4.0), shards).value(0)


def test_a_false_shape_takes_no_memory(tmp_path):
    worker = Worker(tmp_path)
    worker.step(0, shards={"weight": Shard((10**15,), (0,), (10**15,))})
    with pytest.raises(DamagedRecord, match="block"):
        create_trial(tmp_path).tensor("weight").value(0)


@pytest.mark.parametrize(
    ("last", "status"), [(1, Status.NO_ISSUES_FOUND), (0, Status.ISSUES_FOUND)]
)
def test_rules_judge_the_whole(tmp_path, last, status):
    finished(tmp_path, np.array([0.0, 0, 0, last]), shards_of((4,), [2]))
    assert check(tmp_path, "AllZero:collection_names=weights")[0].status is status
