"""Finds out where a slow PyTorch job's time goes. This one waits for its data.

    python examples/profile_slow_loader.py runs/profile

It needs the extras `torch` and `profiler`, and `tensorboard` to see the timeline.
"""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import smdebug_lite.pytorch as smd
from smdebug_lite.profiler import MergedTimeline, MergeUnit, PandasFrame

CONFIG = Path(__file__).parent.parent / "config" / "profiler_windows.json"
FIRST_STEP, LAST_STEP = 10, 29  # The config's dataloader range.


class SlowImages(Dataset[tuple[torch.Tensor, int]]):
    """Random images that take 4 ms each to arrive, as from a network disk."""

    def __len__(self) -> int:
        return 1600

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.004)
        return torch.randn(3, 32, 32), index % 10


def train(run: str) -> None:
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 15 * 15, 10)
    )
    loss_function = nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters())
    with smd.Hook(run, export_tensorboard=True) as hook:
        hook.register_module(model)
        hook.register_loss(loss_function)
        hook.set_mode(smd.modes.TRAIN)
        for images, labels in DataLoader(SlowImages(), batch_size=32, num_workers=2):
            with hook.span("augment"):
                images = images.flip(-1) + 0.1 * torch.randn_like(images)
            optimizer.zero_grad()
            loss_function(model(images), labels).backward()
            optimizer.step()


def explain(run: str) -> None:
    _, spans = PandasFrame(run).get_profiler_data_by_step(FIRST_STEP, LAST_STEP)
    spans = spans[
        spans.process.isin(["DataLoaderIter", "User", "Forward", "Backward", "Optimizer"])
    ]
    times_ms = (spans.end_time_us - spans.start_time_us) / 1000
    means = times_ms.groupby([spans.process, spans.framework_metric]).mean()
    print(f"\nMean time in steps {FIRST_STEP} to {LAST_STEP}, in ms:")
    print(means.sort_values(ascending=False).round(1).to_string(header=False))
    merged = MergedTimeline(run).merge_timeline(FIRST_STEP, LAST_STEP + 1, MergeUnit.STEP)
    print(f"\nFor ui.perfetto.dev: {merged}\nOr run: tensorboard --logdir {run}/tensorboard")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Profile a job with a slow data loader.")
    parser.add_argument("run", help="a new folder for the run")
    run_folder = parser.parse_args().run
    os.environ["SMPROFILER_CONFIG_PATH"] = str(CONFIG)
    train(run_folder)
    explain(run_folder)
