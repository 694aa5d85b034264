"""The PyTorch workloads, served to `benchmarks.recording` from a process of their own.

The same code drives smdebug_lite and smdebug, so it also runs on Python 3.9 and torch 1.12.
"""

from __future__ import annotations

import importlib
import os
import shutil
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import torch
from torch import nn

from benchmarks.harness import Timing, serve, timed

PARAMETERS = ["weights", "biases", "gradients"]

# Steps, and how often one is saved.
SCHEDULES = {"large": (64, 4), "small": (300, 1)}


class Job:
    """A model with its optimizer and one batch."""

    def __init__(self, workload: str, modules: int = 40) -> None:
        torch.manual_seed(0)
        if workload == "large":
            width, rows = 1024, 32
            layers: list[nn.Module] = [nn.Linear(width, width) for _ in range(12)]
        else:
            width, rows = (16 if workload == "small" else 8), 4
            pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(modules // 2)]
            layers = [layer for pair in pairs for layer in pair]
        self.model, self.batch = nn.Sequential(*layers), torch.randn(rows, width)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def run(self, steps: int, before_update: Callable[[int], None] | None = None) -> None:
        """Train."""
        for step in range(steps):
            self.optimizer.zero_grad()
            self.model(self.batch).square().mean().backward()
            if before_update:
                before_update(step)
            self.optimizer.step()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its parameters and their gradients."""
        named = dict(self.model.named_parameters())
        gradients = {f"gradient/{n}": p.grad for n, p in named.items() if p.grad is not None}
        return {**named, **gradients}


_job = cache(Job)


def _hook(library: str, folder: str, model: nn.Module, every: int, **options: Any) -> Any:
    smd = importlib.import_module(f"{library}.pytorch")
    shutil.rmtree(folder, ignore_errors=True)
    options.setdefault("save_config", smd.SaveConfig(save_interval=every))
    hook = smd.Hook(folder, **options)
    hook.register_module(model)
    return hook


def idle(library: str | None, folder: str, modules: int, steps: int) -> Timing:
    """Steps under `save_all` of which none is due. The hook is made and closed outside the clock.

    Ours comes off again, so one model serves all turns and its place in memory cannot matter.
    """
    job = _job("idle", modules) if library != "smdebug" else Job("idle", modules)
    hook = None
    if library:
        never = importlib.import_module(library).SaveConfig(start_step=10**9)
        hook = _hook(library, folder, job.model, 1, save_all=True, save_config=never)
    job.run(3)
    timing = timed(lambda: job.run(steps))
    if hook:
        hook.close()
    return timing


def record(library: str | None, workload: str, folder: str, histograms: bool = False) -> Timing:
    """A whole run, from making the hook to the end of `close()`."""
    job, (steps, every) = Job(workload), SCHEDULES[workload]
    options: dict[str, Any] = {"export_tensorboard": histograms}
    options.update(
        {"include_collections": PARAMETERS} if workload == "large" else {"save_all": True}
    )
    job.run(2)
    shutil.rmtree(folder, ignore_errors=True)

    def work() -> None:
        hook = library and _hook(library, folder, job.model, every, **options)
        job.run(steps)
        if hook:
            hook.close()

    return timed(work)


def summary_writer(folder: str) -> Timing:
    """The large run's histograms, and no values, through torch.utils.tensorboard."""
    from torch.utils.tensorboard import SummaryWriter

    job, (steps, every) = Job("large"), SCHEDULES["large"]
    job.run(2)
    shutil.rmtree(folder, ignore_errors=True)

    def work() -> None:
        with SummaryWriter(folder) as writer:

            def add(step: int) -> None:
                for name, tensor in job.tensors().items() if step % every == 0 else ():
                    writer.add_histogram(name, tensor, step)

            job.run(steps, add)

    return timed(work)


def _before_updates(callback: Callable[..., None]) -> Any:
    from torch.optim.optimizer import register_optimizer_step_pre_hook  # Not in torch 1.12.

    return register_optimizer_step_pre_hook(callback)


class Stopwatch:
    """Sums the time spent in a hook's callbacks on a model and its optimizer.

    Torch runs those between ours, provided that the stopwatch is made after the hook.
    """

    def __init__(self, model: nn.Module) -> None:
        self.seconds = 0.0
        self._handles = [
            model.register_forward_pre_hook(self.start, prepend=True),
            model.register_forward_pre_hook(self.stop),
            _before_updates(self.stop),
        ]

    def start(self, *args: Any) -> None:
        """Call just before `optimizer.step()`."""
        self.seconds -= time.perf_counter()

    def stop(self, *args: Any) -> None:
        """Ends what `start` began."""
        self.seconds += time.perf_counter()

    def remove(self) -> None:
        """Take the stopwatch off."""
        for handle in self._handles:
            handle.remove()


def stall(how: str, folder: str, steps: int = SCHEDULES["large"][0]) -> tuple[float, float, float]:
    """For a saved step of the large run: the time spent in callbacks, the whole step's, and the
    time in callbacks without the first saved step, which touches the buffer's pages.

    `how` is "smdebug_lite", "none", or "copy": the limit, a plain copy into reused buffers.
    """
    job, (_, every) = Job("large"), SCHEDULES["large"]
    job.run(2)
    buffers = {name: tensor.detach().clone() for name, tensor in job.tensors().items()}
    step, saved_steps, first = 0, 0.0, 0.0

    def copy(gradients: bool) -> None:
        for name, tensor in job.tensors().items() if step % every == 0 else ():
            if name.startswith("gradient/") == gradients:
                buffers[name].copy_(tensor.detach())

    hook = None
    if how == "smdebug_lite":
        hook = _hook(how, folder, job.model, every, include_collections=PARAMETERS)
    elif how == "copy":
        job.model.register_forward_pre_hook(lambda *_: copy(gradients=False))
        handle = _before_updates(lambda *_: copy(gradients=True))
    watch = Stopwatch(job.model)
    for step in range(steps):
        saved_steps += timed(lambda: job.run(1, watch.start)).wall * (step % every == 0)
        first = watch.seconds if step == 0 else first
    watch.remove()
    if hook:
        hook.close()
    elif how == "copy":
        handle.remove()
    saved = steps // every
    return watch.seconds / saved, saved_steps / saved, (watch.seconds - first) / (saved - 1)


def read(library: str, folder: str) -> tuple[float, int, float]:
    """Open a run and sum every value: the seconds, the number of values, and their total."""
    create_trial = importlib.import_module(f"{library}.trials").create_trial
    start, count, total = time.perf_counter(), 0, 0.0
    trial = create_trial(folder)
    for name in trial.tensor_names():
        tensor = trial.tensor(name)
        for step in tensor.steps():
            count, total = count + 1, total + float(tensor.value(step).sum())
    return time.perf_counter() - start, count, total


def read_plainly(folder: str) -> Timing:
    """The limit: read the event files' bytes, and nothing else."""
    buffer = bytearray(1 << 22)

    def work() -> None:
        for parent, _, names in os.walk(os.path.join(folder, "events")):
            for name in names:
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass

    return timed(work)


def memory(workload: str, folder: str, steps: int, cap: int) -> list[int]:
    """Resident memory above that of the bare loop after every step, with each of them saved."""
    job, process = Job(workload, modules=4), psutil.Process()
    importlib.import_module("smdebug_lite.pytorch")
    samples = [0] * steps
    job.run(20, lambda step: samples.__setitem__(0, max(samples[0], process.memory_info().rss)))
    bare = samples[0]
    hook = _hook("smdebug_lite", folder, job.model, 1, save_all=True, max_buffer_bytes=cap)

    def sample(step: int) -> None:
        hook.save_scalar("step", step)
        samples[step] = (process.memory_info().rss - bare) >> 20

    job.run(steps, sample)
    hook.close()
    shutil.rmtree(folder)
    return samples


@cache
def _language_model() -> tuple[Any, torch.optim.Optimizer, torch.Tensor]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5), tokens


def distilgpt2(hooked: bool, folder: str, steps: int) -> tuple[float, float, float]:
    """Steps of which the first saves reductions: wall time, background CPU, time in the hook."""
    model, optimizer, tokens = _language_model()
    hook = None
    if hooked:
        from smdebug_lite import ReductionConfig

        reductions = ReductionConfig(["min", "max", "mean", "std"], ["max"], ["l2"])
        options = {"include_collections": PARAMETERS, "reduction_config": reductions}
        hook = _hook("smdebug_lite", folder, model, steps, **options)

    watch = Stopwatch(model)

    def work() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            watch.start()
            optimizer.step()
        if hook:
            watch.seconds += timed(hook.close).wall

    timing = timed(work)
    watch.remove()
    return (*timing, watch.seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve([idle, record, summary_writer, stall, read, read_plainly, memory, distilgpt2])
