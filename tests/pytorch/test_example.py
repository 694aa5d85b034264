"""The example of a hook and the profiler, as a user runs it."""

import json

import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.trials import create_trial
from tests.boards import read_board
from tests.scripts import ROOT, run_script

SOURCE = (ROOT / "examples/pytorch_digits.py").read_text()


def test_the_demo_records_profiles_and_exports(tmp_path):
    profiler = {"SMPROFILER_CONFIG_PATH": str(ROOT / "config/profiler.json")}
    out, err = run_script(tmp_path, SOURCE, "--out", "run", "--epochs", 2, env=profiler)
    assert f"--logdir {tmp_path}/run/tensorboard" in out and "backward" in out
    assert len(err.splitlines()) <= 3

    trial, board = create_trial(tmp_path / "run"), read_board(tmp_path / "run/tensorboard/TRAIN")
    assert trial.tensor("scalar/accuracy").history()[-1].value > 0.7
    losses = trial.tensor("CrossEntropyLoss_output_0").history(modes.TRAIN)
    curve = [(event.step, event.value) for event in board.Scalars("CrossEntropyLoss_output_0")]
    assert curve == [(point.step, point.value) for point in losses] and len(curve) == 100
    for event in board.Histograms("weights/DigitNet_conv2.weight"):
        weight, found = (
            trial.tensor("DigitNet_conv2.weight").value(event.step),
            event.histogram_value,
        )
        assert found.bucket == np.histogram(weight, [-np.inf, *found.bucket_limit])[0].tolist()

    (timeline,) = (tmp_path / "run/framework/pevents").rglob("*_pythontimeline.json")
    events = json.loads(timeline.read_text())
    phases = {e["pid"]: e["args"].get("name") for e in events if e["name"] == "process_name"}
    spans = [e for e in events if e["ph"] == "X" and e["args"].get("step_num") == "7"]
    by_phase = {phases[e["pid"]]: (e["ts"], e["ts"] + e["dur"]) for e in spans}
    start, end = by_phase["Step:ModeKeys.TRAIN"]
    times = [start, *by_phase["Forward"], *by_phase["Backward"], *by_phase["Optimizer"], end]
    assert times == sorted(times)


@pytest.mark.long
def test_the_demo_from_the_sample_config(tmp_path):
    run_script(tmp_path, SOURCE, "--config", ROOT / "config/hook.json", "--epochs", 2)
    trial = create_trial(tmp_path / "runs/from_config")
    assert trial.tensor("DigitNet_head.weight").steps(modes.TRAIN) == [0, 50]
    assert trial.tensor_names(collection="activations") == ["relu1_output_0", "relu2_output_0"]
    assert set(trial.tensor("relu1_output_0").reduction_values(0)) == {
        ("mean", False),
        ("std", False),
    }
