"""Runs that smdebug wrote read as smdebug's own reader read them."""

import json
import shutil

import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.exceptions import MissingCollectionFiles
from smdebug_lite.trials import create_trial
from tests.expected import assert_as_expected, differences, load_expected
from tests.scripts import run_script

RUNS = [
    "keras_fit",
    "keras_fit_plain",
    "keras_profiler",
    "pytorch_profiler",
    "pytorch_reductions",
    "pytorch_save_all",
    "session_hook",
]


@pytest.mark.parametrize("name", RUNS)
def test_reads_as_expected(smdebug_run, warned, name):
    run = smdebug_run(name)
    expected = load_expected(run)
    trial = create_trial(run)
    assert_as_expected(trial, expected, rtol=1e-12, atol=0)
    assert trial.tensor_names() == expected["tensor_names"]
    assert (trial.name, trial.path, trial.loaded_all_steps) == (name, str(run), True)
    assert trial.faults() == {}
    assert warned == []


def test_the_comparison_notices_each_kind_of_difference(smdebug_run):
    run = smdebug_run("pytorch_save_all")
    trial, expected = create_trial(run), load_expected(run)
    record = expected["tensors"]["Net_conv.bias"]["records"][0]
    record["value"]["head"][1] *= 1.001
    record["shape"] = [3]
    expected["steps"]["EVAL"].pop()
    expected["collections"]["weights"].remove("Net_conv.weight")
    assert list(differences(trial, expected)) == [
        "collection weights has Net_conv.weight",
        "steps EVAL",
        "tensor Net_conv.bias step 0 worker_0 shape",
        "tensor Net_conv.bias step 0 worker_0 value head",
    ]
    with pytest.raises(AssertionError, match="steps EVAL"):
        assert_as_expected(trial, expected, except_for=["Net_conv"])
    with pytest.raises(AssertionError, match="'modes' excuses nothing"):
        assert_as_expected(trial, expected, except_for=["Net_conv", "^steps", "modes"])


def test_first_weights_are_the_recipes(smdebug_run):
    weight = create_trial(smdebug_run("pytorch_save_all")).tensor("Net_head.0.weight")
    wave = (0.5 * np.sin(np.arange(32) + 2)).astype(np.float32).reshape(4, 8)
    np.testing.assert_array_equal(weight.value(0, modes.TRAIN), wave, strict=True)


def test_history_has_the_time_given_to_save_scalar(smdebug_run):
    (point,) = create_trial(smdebug_run("keras_fit")).tensor("scalar/after").history()
    assert point[:4] == (8, modes.PREDICT, 0, 1600000100.5)
    assert point.value.tolist() == [7]


def test_a_shape_entry_does_not_hide_the_value(smdebug_run):
    run = smdebug_run("pytorch_save_all")
    before = create_trial(run).tensor("Net_conv.bias").value(0)
    path = run / "index/000000000/000000000000_worker_0.json"
    index = json.loads(path.read_text())
    entry = {"tensorname": "Net_conv.bias", "originalname": "Net_conv.bias", "shape": [2]}
    path.write_text(json.dumps({**index, "shape_payload": [entry]}, sort_keys=True, indent=1))
    tensor = create_trial(run).tensor("Net_conv.bias")
    assert tensor.shape(0) == (2,)
    np.testing.assert_array_equal(tensor.value(0), before)


def test_a_finished_run_without_its_collections_is_refused(smdebug_run):
    run = smdebug_run("session_hook")
    shutil.rmtree(run / "collections")
    with pytest.raises(MissingCollectionFiles, match="0 of its 1 collections files"):
        create_trial(run)


def test_reads_with_no_framework_installed(smdebug_run, tmp_path):
    source = """
        import sys
        for name in ("torch", "tensorflow", "keras", "tensorboard", "pandas", "boto3"):
            sys.modules[name] = None  # Makes its import fail.
        from smdebug_lite.trials import create_trial
        assert not {"google.protobuf", "psutil", "pynvml"} & set(sys.modules)
        for path in sys.argv[1:]:
            trial = create_trial(path)
            print(sum(len(trial.tensor(name).values()) for name in trial.tensor_names()))
    """
    runs = [smdebug_run("pytorch_save_all"), smdebug_run("keras_fit")]
    out, err = run_script(tmp_path, source, *runs)
    counts = [sum(len(t["records"]) for t in load_expected(r)["tensors"].values()) for r in runs]
    assert (list(map(int, out.split())), err) == (counts, "")
