"""`max_run_bytes`: a run stays under it, with its first, latest and evenly spread steps."""

import numpy as np
import pytest

from smdebug_lite import SaveConfig, modes
from smdebug_lite.cli import main
from smdebug_lite.exceptions import SMDebugValueError, StepUnavailable
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import ToyHook

CAP = 1 << 20
OPTIONS = {"save_config": SaveConfig(save_interval=1), "save_all": True, "max_run_bytes": CAP}


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def train(hook, steps, elements=5000):
    for _ in range(steps):
        hook.run(w=np.full(elements, hook.step + 1.0))


def test_older_steps_are_thinned_evenly_also_after_a_resume(tmp_path, warned):
    for resume in (False, True):
        with ToyHook(tmp_path, resume=resume, **OPTIONS) as hook:
            for _ in range(20):
                train(hook, 10)
                hook.flush()
                assert size(tmp_path) <= CAP
        trial = create_trial(tmp_path)
        steps, total = trial.steps(), 200 * (1 + resume)
        assert steps[0] == 0 and steps[-3:] == [total - 3, total - 2, total - 1]
        assert size(tmp_path) > 0.65 * CAP and np.diff(steps).max() <= total / 5
        assert all((value == step).all() for step, value in trial.tensor("w").values().items())
        assert len(steps) + trial.faults()["steps removed by the cap"] == total
    assert "has reached max_run_bytes" in warned[0] and main(["verify", str(tmp_path)]) == 0


def test_each_mode_and_each_capture_keeps_its_place(tmp_path):
    with ToyHook(tmp_path, **OPTIONS) as hook:
        for step in range(200):
            hook.set_mode(modes.EVAL if step % 2 else modes.TRAIN)
            hook.run(w=np.zeros(5000), **({"capture/x": np.ones(1)} if step == 42 else {}))
    trial = create_trial(tmp_path)
    assert min(len(trial.steps(modes.TRAIN)), len(trial.steps(modes.EVAL))) >= 6
    assert trial.tensor("capture/x").steps() == [42]


def test_a_follower_is_told_that_a_step_is_gone(tmp_path):
    with ToyHook(tmp_path, **OPTIONS) as hook:
        train(hook, 4)
        hook.flush()
        tensor = create_trial(tmp_path).tensor("w")
        train(hook, 100)
    with pytest.raises(StepUnavailable, match="max_run_bytes"):
        tensor.value(1)
    assert list(tensor.values()) == create_trial(tmp_path).steps()


def test_scalars_and_tensorboard_give_up_their_oldest_files(tmp_path):
    with ToyHook(tmp_path, export_tensorboard=True, max_run_bytes=CAP) as hook:
        for step in range(12_000):
            hook.run()
            hook.save_scalar("x", step)
            if step % 400 == 0:
                hook.flush()
    steps = create_trial(tmp_path).tensor("scalar/x").steps()
    assert size(tmp_path) <= CAP / 4
    assert steps == list(range(steps[0], 12_000)) and 0 < steps[0] < 8000


def test_a_step_that_cannot_fit_is_counted(tmp_path, warned):
    with ToyHook(tmp_path, **OPTIONS) as hook:
        train(hook, 2, elements=CAP // 8)
    assert (
        size(tmp_path) < CAP and create_trial(tmp_path).faults()["steps too large for the cap"] == 2
    )


def test_wrong_caps(tmp_path):
    with pytest.raises(SMDebugValueError, match="max_run_bytes"):
        ToyHook(tmp_path, max_run_bytes=1000)
    with pytest.raises(SMDebugValueError, match="lifecycle rule"):
        ToyHook("s3://bucket/run", max_run_bytes=CAP)
