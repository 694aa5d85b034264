"""One rank of a DDP or FSDP2 job, bare or under `watch`, served to `benchmarks.distributed`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.harness import serve
from benchmarks.watch_workloads import _job, _state, finish, run


class _WithLoss(nn.Module):
    """The jobs call their model within their loss function, so that is what gets wrapped."""

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self) -> Tensor:
        return self._loss()


def set_up(name: str, spread: str, tool: str, folder: str, rank: int) -> None:
    """Meet the other rank on loopback, and make the job."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(f"{folder}.meeting", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model, loss, optimizer = _job(name)
    if spread == "DDP":
        loss = nn.parallel.DistributedDataParallel(_WithLoss(model, loss))
    else:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
        kind: Any = type(optimizer)
        optimizer = kind(model.parameters(), lr=optimizer.defaults["lr"])
    _state.update(model=model, loss=loss, optimizer=optimizer, context=nullcontext, folder=folder)
    if tool == "watch":
        import smdebug_lite

        _state["hook"] = smdebug_lite.watch(model, folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve([set_up, run, finish])
    dist.destroy_process_group()
