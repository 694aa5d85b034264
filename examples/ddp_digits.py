"""Train on scikit-learn's digits with several ranks, under `watch`.

torchrun --nproc-per-node 2 examples/ddp_digits.py
torchrun --nproc-per-node 2 examples/ddp_digits.py --fault slow-loader
torchrun --nproc-per-node 2 --max-restarts 1 examples/ddp_digits.py --fault crash --checkpoint a.pt
"""

from __future__ import annotations

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import smdebug_lite

FAULTY_STEP = 60


def load_slowly(rows: list[tuple[Tensor, ...]]) -> list[Tensor]:
    time.sleep(0.05)
    return default_collate(rows)


def join_the_other_ranks(restart: int) -> None:
    # torchrun's store outlives a restart, and gloo would find the dead ranks' addresses in it.
    store, rank, ranks = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(f"start {restart}", store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on digits with DDP, under watch.")
    parser.add_argument("--out", help="by default a fresh folder, which the ranks agree on")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--checkpoint", help="save here after each epoch, and resume from here")
    parser.add_argument("--fault", choices=["slow-loader", "nan", "crash"], help="on the last rank")
    options = parser.parse_args()

    restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    join_the_other_ranks(restart)
    rank = dist.get_rank()
    fault = options.fault if rank == dist.get_world_size() - 1 and not restart else None

    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    data = TensorDataset(images[:1500], labels[:1500])
    sampler: DistributedSampler[object] = DistributedSampler(data)
    collate = load_slowly if fault == "slow-loader" else default_collate
    loader = DataLoader(data, batch_size=30, sampler=sampler, collate_fn=collate)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    step = 0
    if options.checkpoint and os.path.exists(options.checkpoint):
        saved = torch.load(options.checkpoint)
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]

    with smdebug_lite.watch(model, options.out, resume=step > 0, stop_on="NonFiniteOrigin") as hook:
        hook.set_step(step)
        for epoch in range(step // len(loader), options.epochs):
            sampler.set_epoch(epoch)
            for x, y in loader:
                if step == FAULTY_STEP and fault == "nan":
                    x[3, 20] = torch.nan
                loss = nn.functional.cross_entropy(model(x), y)
                if step == FAULTY_STEP and fault == "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1
            if options.checkpoint and rank == 0:
                state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, options.checkpoint)

    if rank == 0:
        accuracy = (net(images[1500:]).argmax(1) == labels[1500:]).float().mean()
        print(f"Held-out accuracy: {accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
