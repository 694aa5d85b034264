"""Jobs under `watch` and under its peers, one to a process, served to `benchmarks.watching`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from benchmarks.harness import Timing, serve, timed

_state: dict[str, Any] = {}


def _job(name: str) -> tuple[nn.Module, Callable[[], Tensor], torch.optim.Optimizer]:
    torch.manual_seed(0)
    model: Any
    if name == "distilgpt2":
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        tokens = torch.randint(model.config.vocab_size, (4, 128))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        return model, lambda: model(tokens, labels=tokens).loss, optimizer
    if name == "resnet18":
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
        model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes)).train()
        images, classes = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
        sgd = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        return model, lambda: model(images, labels=classes).loss, sgd
    width, rows = (256, 96) if name == "mlp" else (8, 4)
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    x, labels = torch.randn(rows, 64), torch.randint(10, (rows,))
    adam = torch.optim.Adam(model.parameters(), lr=1e-5)
    return model, lambda: nn.functional.cross_entropy(model(x), labels), adam


def _put_on_empty_hooks(model: nn.Module) -> None:
    """The least that any tool pays for hearing of a step's phases and reading its loss."""

    def nothing(*arguments: Any) -> None:
        pass

    def backward(roots: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Any:
        roots[0].item()
        return run_backward(roots, *args, **kwargs)

    model.register_forward_pre_hook(nothing, with_kwargs=True)
    model.register_forward_hook(nothing, with_kwargs=True, always_call=True)
    register_optimizer_step_pre_hook(nothing)
    register_optimizer_step_post_hook(nothing)
    run_backward = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = backward  # type: ignore[assignment]


def set_up(name: str, tool: str, folder: str) -> None:
    """Make the job, under a tool with its defaults or under none."""
    model, loss, optimizer = _job(name)
    _state.update(model=model, loss=loss, optimizer=optimizer, context=nullcontext, folder=folder)
    if tool == "watch":
        import smdebug_lite

        _state["hook"] = smdebug_lite.watch(model, folder)
    elif tool == "empty hooks":
        _put_on_empty_hooks(model)
    elif tool == "detect_anomaly":
        _state["context"] = torch.autograd.detect_anomaly
    elif tool == "DebugUnderflowOverflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        _state["tool"] = DebugUnderflowOverflow(model)
    elif tool.startswith("wandb"):
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        import wandb

        os.makedirs(folder, exist_ok=True)
        _state["tool"] = wandb.init(dir=folder)
        wandb.watch(model, log="all", log_freq=1)


def run(steps: int) -> Timing:
    """Train."""

    def work() -> None:
        for _ in range(steps):
            with _state["context"]():
                _state["optimizer"].zero_grad()
                _state["loss"]().backward()
            _state["optimizer"].step()

    return timed(work)


def memory(steps: int, samples: int) -> list[int]:
    """Resident memory in MiB at even points of a run."""
    process = psutil.Process()
    return [run(steps // samples) and process.memory_info().rss >> 20 for _ in range(samples)]


def finish(first_step: int) -> dict[str, float]:
    """Close the run, and say what it holds from this step on."""
    from smdebug_lite.trials import create_trial

    close_seconds = timed(_state["hook"].close).wall
    trial = create_trial(_state["folder"])
    steps = trial.vitals()
    late = steps.steps >= first_step
    busy = steps["step_seconds"] - steps["data_seconds"]  # Without the other contenders' turns.
    total, own = busy[late].sum(), steps["recorder_seconds"][late].sum()
    counts = {
        "gradient norm": np.isfinite(steps["gradient_norm"][late]).sum(),
        "layers' norms": (trial.vitals("parameters").steps >= first_step).sum(),
        "activations": (trial.vitals("activations").steps >= first_step).sum(),
    }
    files = [path for path in Path(_state["folder"]).rglob("*") if path.is_file()]
    return {
        "close": close_seconds,
        "self-timed": float(total / (total - own)),
        "vitals bytes": sum(path.stat().st_size for path in files if path.suffix == ".vitals"),
        "bytes": sum(path.stat().st_size for path in files),
        **{name: int(count) for name, count in counts.items()},
        "steps": int(late.sum()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve([set_up, run, memory, finish])
