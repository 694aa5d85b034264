"""For torchrun: `FOLDER STEPS` of a watched DDP job that takes a second a step, mostly asleep.

Its model has 148 parameters, as GPT-2 has, since that sets the size of the vitals.
"""

from __future__ import annotations

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import smdebug_lite


def main(folder: str, steps: int) -> None:
    dist.init_process_group("gloo")
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(37))
    net = nn.Sequential(*blocks)
    net.register_forward_pre_hook(lambda module, args: time.sleep(1 - time.time() % 1))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with smdebug_lite.watch(model, folder):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(32, 16)).square().mean().backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
