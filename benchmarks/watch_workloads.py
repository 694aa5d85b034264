"""Jobs under `watch` and under its peers, one to a process, served to `benchmarks.watching`."""

from __future__ import annotations

import atexit
import importlib
import os
import socket
import subprocess
import sys
import time
from collections import deque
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
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(100, 32), encoder, nn.Linear(32, 100))
        words, following = torch.randint(100, (2, 4, 16))
        adamw = torch.optim.AdamW(model.parameters(), lr=1e-5)
        return model, lambda: nn.functional.cross_entropy(model(words).mT, following), adamw
    width, rows = (256, 96) if name == "mlp" else (8, 4)
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    x, labels = torch.randn(rows, 64), torch.randint(10, (rows,))
    adam = torch.optim.Adam(model.parameters(), lr=1e-5)
    return model, lambda: nn.functional.cross_entropy(model(x), labels), adam


def _put_on_bare_hooks(model: nn.Module) -> None:
    """The least that any tool pays: it reads the clock at each of a step's events, and the loss."""
    readings: deque[float] = deque(maxlen=1000)

    def read_clock(*arguments: Any) -> None:
        readings.append(time.perf_counter())

    def backward(roots: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Any:
        readings.extend((roots[0].item(), time.perf_counter()))
        gradients = run_backward(roots, *args, **kwargs)
        readings.append(time.perf_counter())
        return gradients

    model.register_forward_pre_hook(read_clock, with_kwargs=True)
    model.register_forward_hook(read_clock, with_kwargs=True, always_call=True)
    register_optimizer_step_pre_hook(read_clock)
    register_optimizer_step_post_hook(read_clock)
    run_backward = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = backward  # type: ignore[assignment]


def _start_traceml(model: nn.Module, folder: str) -> None:
    """With its aggregator on a free port of the loopback, until this process ends."""
    traceml = importlib.import_module("traceml_ai")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    main = "from traceml_ai.launcher.cli import main; main()"
    options = ["--logs-dir", folder, "--run-name", "peer", "--aggregator-port", str(port)]
    server = subprocess.Popen(
        [sys.executable, "-c", main, "serve", *options], stdout=subprocess.DEVNULL
    )
    atexit.register(server.kill)
    where = {"aggregator_host": "127.0.0.1", "aggregator_port": port, "logs_dir": folder}
    traceml.init(session_id="peer", connect_timeout_sec=60, on_missing_aggregator="raise", **where)
    _state["context"] = lambda: traceml.trace_step(model)


def set_up(name: str, tool: str, folder: str) -> None:
    """Make the job, under a tool with its defaults or under none."""
    model, loss, optimizer = _job(name)
    _state.update(model=model, loss=loss, optimizer=optimizer, context=nullcontext, folder=folder)
    if tool == "watch":
        import smdebug_lite

        _state["hook"] = smdebug_lite.watch(model, folder)
    elif tool == "bare hooks":
        _put_on_bare_hooks(model)
    elif tool == "TraceML":
        _start_traceml(model, f"{folder}-traceml")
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


def memory(steps: int, samples: int) -> list[list[int]]:
    """Resident MiB of the job, and of the process that follows it, at even points of a run."""
    job, sizes = psutil.Process(), []
    for _ in range(samples):
        run(steps // samples)
        following = sum(child.memory_info().rss for child in job.children())
        sizes.append([job.memory_info().rss >> 20, following >> 20])
    return sizes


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
