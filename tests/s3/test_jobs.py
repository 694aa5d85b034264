"""`run` and `launch` with an s3:// address, on real training scripts."""

import struct
import subprocess
import sys

import numpy as np

from smdebug_lite.cli import main
from smdebug_lite.core.reader import FileReader
from smdebug_lite.debugger import DebuggerHookConfig, Rule, launch, rule_configs
from smdebug_lite.rules import Status
from smdebug_lite.storage import layout
from smdebug_lite.storage.s3.spool import Spool
from smdebug_lite.trials import create_trial
from tests.waiting import wait_until

SECRET = 12345.678
NAN_IN_BATCH = f"""
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(30):
    batch = torch.randn(8, 4)
    if step == 20:
        batch[0, 0], batch[1, 1] = float("nan"), {SECRET}
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


def test_captured_batches_are_uploaded_only_on_request(bucket, tmp_path, capsys):
    (tmp_path / "train.py").write_text(NAN_IN_BATCH)
    command = [
        sys.executable,
        "-m",
        "smdebug_lite",
        "run",
        "--out",
        bucket.run,
        tmp_path / "train.py",
    ]
    said = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stderr
    assert "NonFiniteOrigin at step 20" in said and f"check {bucket.run}" in said
    assert said.count("sync --batches") == 1 and str(tmp_path / "spools") not in said

    def leaks():
        return [key for key in bucket.listing() if struct.pack("<f", SECRET) in bucket.read(key)]

    trial = create_trial(bucket.run)
    (incident,) = trial.incidents()
    assert leaks() == [] and not trial.has_tensor("capture/batch/input_0")
    others = trial.tensor_names(step=incident.saved_at)
    assert others and all(trial.tensor(name).value(incident.saved_at).size for name in others)
    assert main(["check", bucket.run]) == 1 and main(["verify", bucket.run]) == 0
    events = bucket.download(tmp_path) / layout.event_file(incident.saved_at, "worker_0")
    assert others == sorted(name for name, *_ in FileReader(str(events)).read_tensors())

    assert main(["sync"]) == 0 and "--batches sends those" in capsys.readouterr().out
    assert leaks() == [] and main(["sync", "--batches", bucket.run]) == 0
    batch = create_trial(bucket.run).tensor("capture/batch/input_0").value(incident.saved_at)
    assert batch[1, 1] == np.float32(SECRET) and len(leaks()) == 1
    wait_until(lambda: Spool.all() == [])


ZEROS = """
import numpy as np
from tests.capture.toy_hook import ToyHook
hook = ToyHook.create_from_json_file()
hook.run(3, w=np.zeros(4))
"""


def test_launch_records_below_the_s3_output_path(bucket, tmp_path, pytestconfig):
    (tmp_path / "zeros.py").write_text(ZEROS)
    job = launch(
        tmp_path / "zeros.py",
        DebuggerHookConfig(f"s3://{bucket.name}/jobs"),
        rules=Rule.sagemaker(rule_configs.all_zero(), rule_parameters={"tensor_regex": "w"}),
        env={"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert job.wait(120) == 0
    assert job.out_dir.startswith(f"s3://{bucket.name}/jobs/") and job.out_dir.endswith(
        "/debug-output"
    )
    assert job.rule_statuses == {"AllZero": Status.ISSUES_FOUND}
    assert job.trial.tensor("w").value(0).tolist() == [0] * 4 and job.trial.loaded_all_steps
