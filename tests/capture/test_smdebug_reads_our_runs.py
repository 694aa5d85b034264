"""smdebug 1.0.34 itself as the reader. SMDEBUG_PYTHON names its environment, as in .ci/run."""

import json
import os
import subprocess

import numpy as np
import pytest

from smdebug_lite import ReductionConfig, SaveConfig, modes
from smdebug_lite.core.collection import Collection
from tests.capture.toy_hook import ToyHook

READER = """
import json, sys
from smdebug import modes
from smdebug.trials import create_trial

trial = create_trial(sys.argv[1])
tensor = trial.tensor
print(json.dumps({
    "steps": [trial.steps(), trial.steps(modes.EVAL)],
    "weights": trial.tensor_names(collection="weights"),
    "w": {name: [str(tensor(name).value(2).dtype), tensor(name).value(2).tolist()]
          for name in trial.tensor_names(regex="^w")},
    "g": [float(tensor("g").reduction_value(0, "max", abs=True)), tensor("g").shape(0)],
    "scalar": {step: value.tolist() for step, value in tensor("scalar/x").values().items()},
}))
"""


@pytest.mark.skipif("SMDEBUG_PYTHON" not in os.environ, reason="SMDEBUG_PYTHON is not set")
def test_smdebug_reads_values_reductions_shapes_and_scalars(tmp_path):
    weights = {
        f"w_{dtype}": np.arange(6).reshape(2, 3).astype(dtype)
        for dtype in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
    }
    weights["w_large"] = np.arange(300_000, dtype=np.float32)
    hook = ToyHook(tmp_path, save_config=SaveConfig(save_interval=2), include_collections="weights")
    reduced = ReductionConfig(abs_reductions=["max"], save_shape=True)
    hook.add_collection(Collection("timed", "^g", None, reduced, SaveConfig(duration=1e-9)))
    for step, mode in enumerate(["TRAIN"] * 3 + ["EVAL"] * 2):
        hook.set_mode(modes[mode])
        hook.run(g=[-3.0, 2.0], **weights)
        hook.save_scalar("x", step / 2)
    hook.close()

    output = subprocess.check_output(
        [os.environ["SMDEBUG_PYTHON"], "-c", READER, tmp_path],
        env={**os.environ, "SMDEBUG_TRAINING_END_DELAY_REFRESH": "0"},
        timeout=120,
    )
    assert json.loads(output.splitlines()[-1]) == {
        "steps": [[0, 2, 3, 4], [0, 1]],
        "weights": sorted(weights),
        "w": {name: [value.dtype.name, value.tolist()] for name, value in weights.items()},
        "g": [3, [2]],
        "scalar": {"0": [0], "2": [1], "3": [1.5], "4": [2]},
    }
