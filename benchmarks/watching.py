"""What `watch` costs with its defaults, beside other tools that look for NaNs and log gradients."""

from __future__ import annotations

import importlib.util
from contextlib import ExitStack

from benchmarks.harness import (
    Remote,
    Settings,
    estimate,
    interleave,
    ratio,
    ratio_of_totals,
    report,
)

WORKLOADS = "benchmarks.watch_workloads"
PEERS = ("detect_anomaly", "DebugUnderflowOverflow", "wandb.watch, every step")


def _cost(
    settings: Settings,
    job: str,
    warm_up: int,
    steps: int,
    rounds: int,
    target: float,
    with_peers: bool = False,
) -> None:
    """Each contender trains on in its own process, `steps` at a turn. TraceML needs installing."""
    others = [
        "bare hooks",
        *["TraceML"] * bool(importlib.util.find_spec("traceml_ai")),
    ] * with_peers
    with ExitStack() as stack:
        names = ("bare", "control", "watch", *others)
        jobs = {name: stack.enter_context(Remote(WORKLOADS)) for name in names}
        for name, process in jobs.items():
            process.call("set_up", job, name, settings.folder)
            process.call("run", warm_up)
        turns = {name: process.turn("run", steps) for name, process in jobs.items()}
        rows = interleave(turns, settings.rounds(rounds), warm_up=0)
        facts = jobs["watch"].call("finish", warm_up)
    cost = ratio_of_totals(rows["watch"], rows["bare"])  # A median would miss the sampled steps.
    report("bare step", estimate(rows["bare"][:, 0] / steps).show("ms", 2, 1e3))
    report("control", ratio_of_totals(rows["control"], rows["bare"]).show())
    for name in others:
        report(name, ratio_of_totals(rows[name], rows["bare"]).show())
    report("watch", cost.show(), cost.at_most(target))
    if with_peers:
        ours, least = (rows[name][:, 0] - rows["bare"][:, 0] for name in ("watch", "bare hooks"))
        added = (f"{1e6 * extra.mean() / steps:.0f}" for extra in (ours, least))
        report("added by it, and by bare hooks", f"{' and '.join(added)} µs a step")
    report("by the recorder's own clock", f"{facts['self-timed']:.4f} x")
    background = rows["watch"][:, 1].sum() / rows["watch"][:, 0].sum()
    report("background CPU", f"{background:.2%} of a core", f"close {facts['close']:.2f} s")
    sampled = (
        f"{name} {facts[name]}" for name in ("gradient norm", "layers' norms", "activations")
    )
    report(f"samples in {facts['steps']} steps after step {warm_up}", ", ".join(sampled))


def watch_small(settings: Settings) -> None:
    """An MLP with a step of about 1.5 ms."""
    _cost(settings, "mlp", warm_up=2048, steps=64, rounds=200, target=1.03, with_peers=True)


def watch_transformer(settings: Settings) -> None:
    """Six transformer layers of width 32, with AdamW."""
    _cost(settings, "transformer", warm_up=1024, steps=8, rounds=160, target=1.02, with_peers=True)


def watch_resnet18(settings: Settings) -> None:
    """ResNet-18 on 8 images of 224 x 224."""
    _cost(settings, "resnet18", warm_up=4, steps=1, rounds=32, target=1.01)


def watch_distilgpt2(settings: Settings) -> None:
    """distilgpt2 on 4 x 128 tokens."""
    _cost(settings, "distilgpt2", warm_up=4, steps=1, rounds=16, target=1.01)


def watch_peers(settings: Settings) -> None:
    """Other tools against the bare step. wandb is offline, and left out unless it is installed."""
    peers = PEERS if importlib.util.find_spec("wandb") else PEERS[:-1]
    for job, steps in (("mlp", 50), ("resnet18", 1), ("distilgpt2", 1)):
        with ExitStack() as stack:
            jobs = {name: stack.enter_context(Remote(WORKLOADS)) for name in ("bare", *peers)}
            for name, process in jobs.items():
                process.call("set_up", job, name, settings.folder)
            turns = {name: process.turn("run", steps) for name, process in jobs.items()}
            rows = interleave(turns, settings.rounds(3))
        for name in peers:
            report(f"{job}: {name}", ratio(rows[name], rows["bare"]).show(digits=2))


def watch_memory(settings: Settings) -> None:
    """Memory and disk over 300,000 steps of a tiny MLP."""
    with Remote(WORKLOADS) as process:
        process.call("set_up", "tiny", "watch", settings.folder)
        mebibytes = process.call("memory", 300_000, 6)
        facts = process.call("finish", 0)
    for name, sizes in zip(("the job", "its follower"), zip(*mebibytes, strict=True), strict=True):
        report(f"{name}, after each 50,000 steps", f"{', '.join(map(str, sizes))} MiB")
    report("disk", f"vitals {facts['vitals bytes'] / 1e6:.1f} MB of {facts['bytes'] / 1e6:.1f} MB")


BENCHMARKS = [
    watch_small,
    watch_transformer,
    watch_resnet18,
    watch_distilgpt2,
    watch_peers,
    watch_memory,
]
