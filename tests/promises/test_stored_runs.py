"""A run that a release has stored opens whole in every later one. record_run.py made these."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.cli import main
from smdebug_lite.rules import check
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import ToyHook

# The first is from before summaries, shards and fingerprints were added to the format.
STORED = {"format_1_early": 1, "format_1": 1, "format_1_sharded": 2}


@pytest.mark.parametrize(("name", "workers"), STORED.items())
def test_it_opens_whole(tmp_path, warned, name, workers):
    with tarfile.open(Path(__file__).parent / "stored" / f"{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run, truth = tmp_path / "run", json.loads((tmp_path / "run.truth.json").read_text())
    trial, saved = create_trial(run), [0, 2, 4, 6, 8]
    assert trial.loaded_all_steps and len(trial.workers()) == workers and trial.faults() == {}

    weights = trial.tensor("Sequential_0.weight").values(modes.TRAIN)
    assert {s: w.tolist() for s, w in weights.items()} == {s: truth["weight"][s] for s in saved}
    gradient = trial.tensor("gradient/Sequential_0.weight")
    norms = [gradient.reduction_value(step, "l2") for step in saved]
    np.testing.assert_allclose(norms, truth["gradient_l2"][::2], rtol=1e-6)
    assert [p.value for p in trial.tensor("scalar/half").history()] == list(np.arange(10) / 2)
    np.testing.assert_array_equal(trial.vitals()["loss"], truth["loss"])
    parameters = trial.vitals("parameters")
    first = parameters["weight_norm"][0, parameters.layers.index("0.weight")]
    assert first == pytest.approx(np.linalg.norm(truth["weight"][0]))
    assert np.isnan(trial.tensor("capture/batch/input_0").value(9)[0, 0])

    (finding, *_) = check(run)
    assert (finding.rule, finding.step) == ("NonFiniteOrigin", 9)
    spans = create_trial(run, profiler=True).get_framework_metrics(0, 2**62)
    assert sum(span.event_phase == "Step:ModeKeys.TRAIN" for span in spans) == 10 * workers
    assert main(["verify", str(run)]) == main(["report", str(run), "-o", f"{run}.html"]) == 0
    assert warned == []
    with ToyHook(run, resume=True) as hook:
        assert hook.step == 9
