"""The examples learn the digits, and print what they read back."""

import runpy

import pytest

import smdebug_lite.tensorflow as smd
from tests.scripts import ROOT


@pytest.mark.parametrize("name", ["keras", "tape", "session"])
def test_example(tmp_path, monkeypatch, capsys, warned, name):
    monkeypatch.setattr("sys.argv", [name, "--out", str(tmp_path / "run"), "--epochs", "4"])
    runpy.run_path(str(ROOT / "examples" / f"{name}_digits.py"), run_name="__main__")
    out, err = capsys.readouterr()
    assert float(out.rpartition("held-out accuracy")[2]) > 0.8
    assert (err.count("[smdebug_lite]"), warned) == (2, [])
    trial = smd.create_trial(tmp_path / "run")
    gradient = trial.tensor(trial.tensor_names(collection="gradients")[0])
    assert gradient.steps(smd.modes.TRAIN) == list(range(0, 200, 25))
