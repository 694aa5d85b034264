"""Train a small CNN on scikit-learn's digits under the hook, then read the run back.

SMPROFILER_CONFIG_PATH=config/profiler.json python examples/pytorch_digits.py
python examples/pytorch_digits.py --config config/hook.json
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import statistics
import sys
import time
from collections import OrderedDict, defaultdict

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import smdebug_lite.pytorch as smd
from smdebug_lite.profiler import LocalAlgorithmMetricsReader, LocalSystemMetricsReader


def make_hook(out_dir: str) -> smd.Hook:
    hook = smd.Hook(
        out_dir,
        export_tensorboard=True,
        save_config=smd.SaveConfig(save_interval=25),
        include_collections=["weights", "biases", "gradients", "activations"],
    )
    hook.get_collection("losses").save_config = smd.SaveConfig(save_interval=1)
    hook.get_collection("activations").include(r"relu\d_output")
    hook.get_collection("activations").reduction_config = smd.ReductionConfig(["mean", "max"])
    return hook


class DigitNet(nn.Sequential):
    def __init__(self) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(1, 16, 3, padding=1),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(16, 32, 3, padding=1),
            relu2=nn.ReLU(),
            pool=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            head=nn.Linear(32 * 4 * 4, 10),
        )
        super().__init__(layers)


def train(hook: smd.Hook, epochs: int) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    loader = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=30, shuffle=True)

    model, criterion = DigitNet(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    hook.register_module(model)
    hook.register_loss(criterion)

    for _ in range(epochs):
        hook.set_mode(smd.modes.TRAIN)
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        hook.set_mode(smd.modes.EVAL)
        with torch.no_grad():
            logits = model(images[1500:])
            criterion(logits, labels[1500:])
            hook.save_scalar("accuracy", (logits.argmax(1) == labels[1500:]).float().mean())
    hook.close()


def show_tensors(out_dir: str) -> None:
    trial = smd.create_trial(out_dir)
    print(f"\n{'collection':<13}{'tensors':>8}{'steps':>7}  for example")
    for name in trial.collections():
        if names := trial.tensor_names(collection=name):
            print(f"{name:<13}{len(names):>8}{len(trial.tensor(names[0]).steps()):>7}  {names[0]}")

    losses = trial.tensor("CrossEntropyLoss_output_0").history(smd.modes.TRAIN)
    accuracy = trial.tensor("scalar/accuracy").history()
    gradient = trial.tensor("gradient/DigitNet_conv1.weight")
    norms = [gradient.reduction_value(step, "l2") for step in gradient.steps()]
    print(f"\n{'':<22}{'first':>8}{'last':>8}")
    for label, values in (
        ("training loss", [point.value.item() for point in losses]),
        ("held-out accuracy", [point.value.item() for point in accuracy]),
        ("conv1's gradient norm", norms),
    ):
        print(f"{label:<22}{values[0]:>8.3f}{values[-1]:>8.3f}")


def show_profile(out_dir: str) -> None:
    now_us = time.time_ns() // 1000
    durations = defaultdict(list)
    for event in LocalAlgorithmMetricsReader(out_dir).get_events(0, now_us):
        durations[event.event_phase].append(event.duration / 1000)
    phases = [phase for phase in ("Forward", "Backward", "Optimizer") if phase in durations]
    medians = [f"{p.lower()} {statistics.median(durations[p]):.2f} ms" for p in phases]
    samples = LocalSystemMetricsReader(out_dir).get_events(0, now_us)
    print(f"\nProfile: median {', '.join(medians)}; {len(samples)} readings of system load")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small CNN on digits under the hook.")
    parser.add_argument("--out", default=time.strftime("runs/digits-%Y%m%d-%H%M%S"))
    parser.add_argument("--config", help="make the hook from this JSON file, and ignore --out")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    if options.config:
        hook = smd.Hook.create_from_json_file(options.config)
    else:
        hook = make_hook(options.out)
    train(hook, options.epochs)
    show_tensors(hook.out_dir)
    if os.path.isdir(os.path.join(hook.out_dir, "framework")):
        show_profile(hook.out_dir)
    if hook.tensorboard_dir:
        program = shutil.which("tensorboard", path=os.path.dirname(sys.executable)) or "tensorboard"
        print(f"\nSee it all with:\n  {shlex.join([program, '--logdir', hook.tensorboard_dir])}")


if __name__ == "__main__":
    main()
