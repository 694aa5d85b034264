"""Send a watched job's vitals and findings to MLflow. One batch is spoilt, so there is a finding.

python examples/watch_mlflow.py [FOLDER]
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

import smdebug_lite

# MLflow reads these as it is imported: send no telemetry, and keep the runs in plain files.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"

import mlflow


def log_vitals(vitals: dict[str, Any]) -> None:
    step = vitals.pop("step")
    if step % 10 == 0:  # This runs on the training thread, and a tracker's call takes a while.
        mlflow.log_metrics(vitals, step=step)


def log_finding(finding: dict[str, Any]) -> None:
    mlflow.set_tag(f"smdebug.{finding['rule']}", finding["message"])
    mlflow.log_dict(finding, f"findings/{finding['rule']}.json")


def main(folder: Path) -> None:
    mlflow.set_tracking_uri(folder.absolute().as_uri())
    mlflow.set_experiment("watch")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    # The hook closes first, so that its last findings still reach the MLflow run.
    with (
        mlflow.start_run(),
        smdebug_lite.watch(model, on_vitals=log_vitals, on_finding=log_finding),
    ):
        for step in range(60):
            x = torch.randn(32, 8)
            y = x.sum(dim=1, keepdim=True)
            if step == 55:
                x[3, 0] = float("nan")
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"The MLflow run is in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "mlruns"))
