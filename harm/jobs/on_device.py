"""PyTorch jobs for a GPU. Without one, the recorder is given the stand-in."""

from __future__ import annotations

import contextlib
import gc
import os
import tempfile
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from harm.jobs import main, scaled, watched
from harm.jobs.training import mlp, print_weights, train

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
stand_in: Any = None


def on_device(*widths: int) -> nn.Module:
    return mlp(*widths).to(DEVICE)


def loss_of(model: nn.Module, rows: int = 64, width: int = 64) -> Tensor:
    x = torch.randn(rows, width, device=DEVICE)
    return (model(x).float() - x[:, :1]).square().mean()


def collect(worker: int) -> None:
    gc.collect()


def forked_workers() -> int:
    """Forks new workers in each epoch, with readings on their way."""
    model = watched(on_device(64, 64, 1))
    data = TensorDataset(torch.randn(256, 64))
    loader = DataLoader(data, 32, num_workers=2, pin_memory=ON_GPU, worker_init_fn=collect)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(scaled(4)):
        for (batch,) in loader:
            x = batch.to(DEVICE, non_blocking=True)
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
    print_weights(model)
    return scaled(4) * len(loader)


def with_autocast(fused: bool) -> int:
    model = watched(on_device(64, 256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=fused)

    def halved(step: int) -> Tensor:
        with torch.autocast(DEVICE, torch.float16):
            return loss_of(model) * (torch.inf if step == 7 else 1)

    return train(model, scaled(50), halved, optimizer, torch.amp.GradScaler(DEVICE))


def mixed_precision() -> int:
    return with_autocast(fused=False)


def fused_optimizer() -> int:
    return with_autocast(fused=True)


def nan_after_dropout() -> int:
    """The replay draws random numbers on the device."""
    model = watched(
        nn.Sequential(nn.Dropout(), on_device(64, 64, 1), nn.Threshold(-1e3, torch.nan))
    )
    sizes = [1e8 if step == 20 else 1 for step in range(30)]
    return train(model, 30, lambda n: model(sizes[n] * torch.randn(64, 64, device=DEVICE)).mean())


def compiled() -> int:
    model = watched(on_device(64, 256, 1))
    fast: Any = torch.compile(model, backend="inductor" if ON_GPU else "aot_eager")
    return train(model, scaled(50), lambda step: loss_of(fast))


def whole_step_graph() -> int:
    """Warms up, captures a whole step, and replays it."""
    model = watched(on_device(64, 256, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(64, 64, device=DEVICE)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()

    side = torch.cuda.Stream() if ON_GPU else None
    if side:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side) if side else contextlib.nullcontext():
        for _ in range(3):
            step()
            optimizer.zero_grad()
    if side:
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(scaled(50)):
            graph.replay()
    else:
        with stand_in.capturing() if stand_in else contextlib.nullcontext():
            step()
    print_weights(model)
    return scaled(50)


def graphed_callable() -> int:
    model: Any = watched(on_device(64, 256, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    try:
        model = torch.cuda.make_graphed_callables(model, (torch.randn(64, 64, device=DEVICE),))
    except Exception as error:
        if ON_GPU:
            raise
        print(error)  # It looks at the hooks before it needs the GPU.
    return train(model, scaled(50), lambda step: loss_of(model), optimizer)


def one_rank() -> int:
    """DDP with NCCL."""
    with tempfile.TemporaryDirectory() as folder:
        backend, meeting = "nccl" if ON_GPU else "gloo", f"file://{folder}/ranks"
        torch.distributed.init_process_group(backend, meeting, rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(watched(on_device(64, 256, 1)))
        steps = train(model, scaled(50), lambda step: loss_of(model))
        torch.distributed.destroy_process_group()
    return steps


def nearly_full_card() -> int:
    """Leaves 48 MiB of the card free after its first steps, and then has a spike and a NaN."""
    model, ballast = watched(on_device(1024, 4096, 1)), []
    factors = {30: 1e3, 35: torch.nan}

    def crowded(step: int) -> Tensor:
        if step == 3 and ON_GPU:
            free = torch.cuda.mem_get_info()[0]
            ballast.append(torch.empty(free - (48 << 20), dtype=torch.uint8, device=DEVICE))
        elif step == 3 and stand_in:
            stand_in.free_bytes = 48 << 20
        return loss_of(model, 4096 if ON_GPU else 64, 1024) * factors.get(step, 1)

    return train(model, 40, crowded)


def timed(model: nn.Module, steps: int, rows: int, width: int) -> int:
    """Notes the time of a step for the harness, in a file."""
    optimizer, times = torch.optim.AdamW(model.parameters(), 1e-4), []

    def timed_loss(step: int) -> Tensor:
        if step in (steps // 5, steps - 1):
            if ON_GPU:
                torch.cuda.synchronize()
            times.append(time.perf_counter())
        return loss_of(model, rows, width)

    train(model, steps, timed_loss, optimizer)
    with open("step_seconds", "w") as file:
        file.write(str((times[1] - times[0]) / (steps - 1 - steps // 5)))
    return steps


def small_model() -> int:
    return timed(watched(on_device(64, 256, 256, 1)), scaled(2000 if ON_GPU else 500), 64, 64)


def large_model() -> int:
    width, rows, steps = (4096, 4096, 100) if ON_GPU else (512, 256, 50)
    return timed(watched(on_device(*[width] * 13, 1)), scaled(steps), rows, width)


JOBS = {
    job.__name__: job
    for job in (
        *(forked_workers, mixed_precision, fused_optimizer, nan_after_dropout, compiled),
        *(whole_step_graph, graphed_callable, one_rank, nearly_full_card, small_model, large_model),
    )
}

if __name__ == "__main__":
    if not ON_GPU and os.environ.get("HARM_HOW", "bare") != "bare":
        from harm.stand_in import StandIn

        stand_in = StandIn().install()
    main(JOBS)
