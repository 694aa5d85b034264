"""What `watch` costs a job of two gloo ranks, with its defaults."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.harness import Remote, Settings, estimate, interleave, ratio_of_totals, report

WORKLOADS = "benchmarks.distributed_workloads"
TARGET = 1.04


def _on_both(ranks: list[Remote], function: str, *args: Any, with_rank: bool = False) -> Any:
    """Call it on both ranks at once, and give the first one's answer."""
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(r.call, function, *args, *[n] * with_rank) for n, r in enumerate(ranks)
        ]
    first, _ = (call.result() for call in calls)
    return first


def _cost(settings: Settings, job: str, spread: str, warm_up: int, steps: int, rounds: int) -> None:
    """Each contender trains on in its own two processes, `steps` at a turn."""
    os.makedirs(settings.folder)
    with ExitStack() as stack:
        jobs = {
            name: [stack.enter_context(Remote(WORKLOADS)) for _ in range(2)]
            for name in ("bare", "control", "watch")
        }
        for name, ranks in jobs.items():
            folder = os.path.join(settings.folder, name)
            _on_both(ranks, "set_up", job, spread, name, folder, with_rank=True)
            _on_both(ranks, "run", warm_up)
        turns = {name: partial(_on_both, ranks, "run", steps) for name, ranks in jobs.items()}
        rows = interleave(turns, settings.rounds(rounds), warm_up=0)
        facts = _on_both(jobs["watch"], "finish", warm_up)
    cost = ratio_of_totals(rows["watch"], rows["bare"])
    report("bare step", estimate(rows["bare"][:, 0] / steps).show("ms", 2, 1e3))
    report("control", ratio_of_totals(rows["control"], rows["bare"]).show())
    report("watch", cost.show(), cost.at_most(TARGET))
    report("by rank 0's own clock", f"{facts['self-timed']:.4f} x", f"close {facts['close']:.2f} s")


def ddp_watch_resnet18(settings: Settings) -> None:
    """ResNet-18 under DDP, on 8 images of 224 x 224 for each of two ranks."""
    _cost(settings, "resnet18", "DDP", warm_up=3, steps=1, rounds=10)


def ddp_watch_small(settings: Settings) -> None:
    """An MLP under DDP, with a step of a few milliseconds."""
    _cost(settings, "mlp", "DDP", warm_up=1024, steps=128, rounds=24)


def fsdp_watch_resnet18(settings: Settings) -> None:
    """The same ResNet-18 under FSDP2."""
    _cost(settings, "resnet18", "FSDP2", warm_up=3, steps=1, rounds=10)


BENCHMARKS = [ddp_watch_resnet18, ddp_watch_small, fsdp_watch_resnet18]
