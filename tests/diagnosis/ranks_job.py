"""For torchrun: a small DDP job, many times over, each time with another fault and its own run."""

import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

import smdebug_lite
import smdebug_lite.pytorch as smd

dist.init_process_group("gloo")
RANK = dist.get_rank()


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.step = fault, 0
        self.hidden, self.norm, self.out = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)

    def forward(self, x):
        if self.fault == "slow_forward" and RANK == 0:
            time.sleep(0.05)
        if self.fault == "killed" and RANK == 1 and self.step == 25:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.out(self.norm(self.hidden(x)).relu())


class OwnWork(dist.Work):
    """As a process group that is written in Python has."""

    def wait(self, timeout):
        return super().wait(timeout)

    def error(self):
        try:
            self.wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            return str(error)


def batches(fault, steps):
    inputs = torch.randn(steps, 32, 8, generator=torch.Generator().manual_seed(RANK))

    def load(numbers):
        batch, step = inputs[numbers[0]], numbers[0]
        if RANK == 1 and fault == "slow_loader":
            time.sleep(0.05)
        if RANK == 1 and fault == "nan" and step == 22:
            batch[3, 0] = torch.nan
        while RANK == 1 and fault == "hang" and step == 22 and not Path("go_on").exists():
            time.sleep(0.05)
        return batch

    return DataLoader(range(steps), collate_fn=load)


def train(fault, steps=40, attach=None):
    torch.manual_seed(0)
    net = Net(fault)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    options = {"stall_seconds": 2} if fault == "hang" else {}
    hook = (
        attach(model) if attach else smdebug_lite.watch(model, fault, overhead_budget=1, **options)
    )
    if fault in ("bare", "healthy"):
        model.register_comm_hook(None, allreduce_hook)  # The script's own, for which there is room.
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    for net.step, x in enumerate(batches(fault, steps)):
        loss = (model(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if fault == "healthy" and net.step == 1:
            assert "timed out" in OwnWork().error()
        if fault == "drift" and RANK == 1 and net.step == 12:
            net.out.bias.data += 0.01
        if fault in ("bare", "healthy") and net.step % 5 == 0:
            if RANK == 0:
                torch.save(net.state_dict(), "checkpoint.pt")
                time.sleep(0.06)
            dist.barrier()
    collectives = dist.group.WORLD._get_sequence_number_for_group() - collectives
    weights = [parameter.tolist() for parameter in net.parameters()]
    Path(f"{fault}_{RANK}.json").write_text(json.dumps([collectives, weights]))
    if hook:
        hook.close()
    dist.barrier()


def profiled(model):
    Path(f"profiler_{RANK}.json").write_text('{"ProfilingIntervalInMilliseconds": 100}')
    os.environ["SMPROFILER_CONFIG_PATH"] = f"profiler_{RANK}.json"
    hook = smd.Hook("profiled")
    del os.environ["SMPROFILER_CONFIG_PATH"]
    hook.register_module(model)
    return hook


train("bare", 60, attach=lambda model: None)
train("healthy", 60)
train("slow_loader", 100, attach=profiled)
for fault in ("slow_loader", "slow_forward", "drift", "nan", "hang", "killed"):
    train(fault)
