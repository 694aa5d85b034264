"""Scalars: every value at its own step, whether or not that step was saved."""

import numpy as np
import pytest

from smdebug_lite import exceptions as errors
from smdebug_lite import modes
from smdebug_lite.trials import create_trial
from tests.trials.runs import START_US, Worker

TRAIN, EVAL = modes.TRAIN, modes.EVAL


@pytest.fixture
def worker(tmp_path):
    worker = Worker(tmp_path)
    worker.scalar("scalar/lr", np.float32(0.5), 0, TRAIN, 0)
    worker.step(0, {"weight": [1], "scalar/lr": [-1.0]}, TRAIN, 0, mirrors=["scalar/lr"])
    worker.scalar("scalar/lr", 0.1, 1, TRAIN, 1)
    worker.scalar("scalar/lr", 2**62 + 1, 1, TRAIN, 1)
    worker.scalar("scalar/lr", 0.3, 4, EVAL, 0)
    worker.step(4, {"scalar/lr": [-1.0]}, EVAL, 0, mirrors=["scalar/lr"], mirrors_only=True)
    return worker


def test_every_value_keeps_its_step_and_dtype(tmp_path, worker):
    worker.close()
    trial = create_trial(tmp_path)
    lr = trial.tensor("scalar/lr")
    assert (trial.steps(), trial.steps(EVAL)) == ([0], [])
    assert (lr.steps(), lr.steps(TRAIN), lr.steps(EVAL)) == ([0, 1, 4], [0, 1], [0])
    assert {s: v.tolist() for s, v in lr.values().items()} == {0: [0.5], 1: [2**62 + 1], 4: [0.3]}
    assert (lr.value(0).dtype, lr.value(0, EVAL)[0], lr.shape(1)) == (np.float32, 0.3, (1,))
    assert (lr.reduction_value(4, "max"), lr.reduction_values(4)) == (0.3, {})
    assert (lr.workers(1), lr.prev_steps(3, 1)) == (["worker_0"], [1])
    history = [(*point[:4], *point.value.tolist()) for point in lr.history(TRAIN)]
    start = START_US / 1e6
    assert history == [
        (0, TRAIN, 0, start, 0.5),
        (1, TRAIN, 1, start + 1, 0.1),
        (1, TRAIN, 1, start + 1, 2**62 + 1),
    ]


def test_the_trial_knows_steps_that_have_only_a_scalar(tmp_path, worker):
    trial = create_trial(tmp_path)
    assert trial.modes() == [TRAIN, EVAL]
    assert (trial.mode_modestep(4), trial.global_step(TRAIN, 1)) == ((EVAL, 0), 1)
    assert trial.tensor_names(step=1) == trial.tensor_names(mode=EVAL) == ["scalar/lr"]
    assert trial.tensor_names(step=0) == ["scalar/lr", "weight"]
    assert create_trial(tmp_path, range_steps=(1, 4)).tensor("scalar/lr").steps() == [1]
    with pytest.raises(errors.TensorUnavailable, match="Closest: 'scalar/lr'"):
        trial.tensor("lr")


def test_a_growing_series(tmp_path, worker):
    lr = create_trial(tmp_path).tensor("scalar/lr")
    assert lr.value(4) == 0.3
    with pytest.raises(errors.StepNotYetAvailable):
        lr.value(6)
    worker.scalar("scalar/lr", 0.4, 4, EVAL, 0)
    assert lr.value(4) == 0.4
    worker.scalar("scalar/lr", 0.7, 7, TRAIN, 5)
    assert (lr.steps(), lr.value(5, TRAIN)) == ([0, 1, 4, 7], 0.7)
    with pytest.raises(errors.StepUnavailable, match="Nearest saved: 4 and 7"):
        lr.value(6)


def test_a_long_series_read_while_it_grows(tmp_path):
    worker = Worker(tmp_path)
    worker.scalar("scalar/x", 0, 0, TRAIN, 0)
    tensor = create_trial(tmp_path).tensor("scalar/x")
    for step in range(1, 2500):
        worker.scalar("scalar/x", step * step, step, (TRAIN, EVAL)[step % 2], step // 2)
        if step % 397 == 0:
            assert tensor.steps(EVAL) == list(range((step + 1) // 2))
    assert tensor.values(EVAL) == {n: (2 * n + 1) ** 2 for n in range(1250)}


def test_each_worker_has_its_own_series(tmp_path):
    first, second = Worker(tmp_path, 0, of=2), Worker(tmp_path, 1, of=2)
    second.scalar("scalar/x", 20, 0)
    second.scalar("scalar/x", 21, 1)
    tensor = create_trial(tmp_path).tensor("scalar/x")
    first.scalar("scalar/x", 10, 0)
    assert tensor.values() == {0: 10, 1: 21}
    assert tensor.values(worker="worker_0") == {0: 10}
    assert [point.value for point in tensor.history()] == [10]
    assert [point.value for point in tensor.history(worker="worker_1")] == [20, 21]
    assert tensor.workers(0) == ["worker_0", "worker_1"]


def test_a_resumed_smdebug_run_has_one_scalar_in_both_forms(smdebug_run):
    run = smdebug_run("keras_fit")
    Worker(run, resume=True).scalar("scalar/after", 8, 9, TRAIN, 6)
    tensor = create_trial(run).tensor("scalar/after")
    assert tensor.values() == {8: 7, 9: 8}
    assert [point.step for point in tensor.history()] == [8, 9]
