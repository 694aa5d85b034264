import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.rules import Finding, Status
from tests.diagnosis.runs import falling

STEPS = np.arange(400)
MIB = 1 << 20


def test_too_few_steps_are_not_called_healthy(run):
    assert run.diagnosis()[0].status is Status.NOT_ENOUGH_DATA
    assert run.train(falling(5)).diagnosis()[0].status is Status.NOT_ENOUGH_DATA
    assert run.train(falling(50)).diagnosis()[0].status is Status.NO_ISSUES_FOUND


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_noise_is_no_finding_at_any_time(run, noise):
    for stretch in np.split(falling(3000, noise), 20):
        assert run.train(stretch).issues(ended=False) == run.issues() == []


def test_a_spike_is_told_only_once_it_is_known_not_to_last(run):
    loss = falling(300)
    loss[200] = 30
    assert run.train(loss[:205]).issues(ended=False) == []
    assert run.train(loss[205:]).issues(ended=False) == [("LossSpike", 200)]


def test_a_collapse_is_not_told_as_a_spike_on_the_way(run):
    run.train(np.r_[falling(200), 80, np.full(60, 2.2)])
    assert run.issues(ended=False) == []
    assert run.issues() == [("Divergence", 200)]


def test_skipped_steps_and_the_other_optimizer_make_no_spike(run):
    loss, second = falling(400), STEPS % 50 == 49
    loss[second], loss[300] = 500, 1e4
    assert run.train(loss, optimizer=second, skipped=STEPS == 300).issues() == []


def test_a_nan_at_the_end_of_a_divergence_is_its_consequence(run):
    run.train(np.r_[falling(100), 10.0 ** np.arange(1, 30, 4), [np.nan] * 30])
    (cause,) = run.incident("non_finite", 108, "forward").diagnosis()
    assert (cause.rule, cause.step) == ("Divergence", 100)
    assert [f.rule for f in cause.consequences] == ["NonFiniteOrigin"]
    assert Finding.from_dict(cause.to_dict()) == cause


def test_a_saved_batch_is_mentioned_on_a_healthy_run(run):
    (verdict,) = run.train(falling(100)).incident("spike", 70, batch_saved=True).diagnosis()
    assert verdict.status is Status.NO_ISSUES_FOUND and "saved at step 70" in verdict.message


def test_what_the_job_got_over_is_no_issue(run):
    run.incident("out_of_memory", 0, "forward", fatal=False).train(falling(100))
    run.incident("stall", 50, "other", between_steps=True)
    assert run.issues() == []
    assert run.incident("stall", 60, "backward").issues() == [("Stall", 60)]


def test_a_pause_after_the_last_step_counts_only_if_the_job_is_cut_off(run):
    run.train(falling(100)).incident("stall", 99, "other", between_steps=True)
    assert run.issues(ended=False) == []
    assert run.issues() == [("Stall", 99)]
    run.worker.close()
    assert run.issues() == []


def test_overfitting_from_a_logged_scalar(run):
    run.train(falling(400))
    for step in STEPS[::20].tolist():
        run.worker.scalar("scalar/val_loss", 0.5 + abs(step - 60) / 200, step, modes.TRAIN, step)
    run.worker.close()
    assert run.issues() == [("Overfitting", 60)]


def hiccups(seed):
    random = np.random.default_rng(seed)
    return 3e-4 + (random.random(400) < 0.1) * random.uniform(0, 0.12, 400)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"data_seconds": 1e-3}, []),
        ({"data_seconds": hiccups(0), "forward_seconds": hiccups(1)}, []),
        ({"data_seconds": (STEPS % 70 == 69) * 2.0}, []),
        ({"other_seconds": ((STEPS % 70 == 0) | (STEPS % 45 == 0)) * 2.0}, []),
        ({"inference_seconds": np.isin(STEPS, [30, 77, 201]) * 2.0}, []),
        ({"forward_seconds": (STEPS % 70 == 69) * 2.0}, [("SlowSteps", 69)]),
        ({"data_seconds": 0.02}, [("InputBound", 5)]),
        ({"data_seconds": (STEPS % 4 == 0) * 0.2}, [("InputBound", 8)]),
        ({"memory_bytes": np.minimum(STEPS, 150) * 4 * MIB}, []),
        ({"memory_bytes": STEPS * 4096 + (STEPS > 250) * 500 * MIB}, []),
        ({"memory_bytes": STEPS * MIB / 16 + STEPS % 2 * 200 * MIB}, []),
        ({"device_memory_bytes": STEPS * MIB}, [("GrowingMemory", 100)]),
    ],
)
def test_time_and_memory(run, columns, expected):
    assert run.train(falling(400), **columns).issues() == expected


@pytest.mark.parametrize(("every", "expected"), [(1000, [("Divergence", 100)]), (10, [])])
def test_a_loss_may_grow_with_rollouts_but_not_after_one_trial_call(run, every, expected):
    loss = np.r_[falling(100), np.full(300, 40.0)]
    assert run.train(loss, inference_seconds=(STEPS % every == 0) * 0.01).issues() == expected
