"""What recording and reading cost, beside the bare loop, the limit, and smdebug."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from benchmarks.harness import ROOT, Remote, Settings, estimate, interleave, ratio, report, timed

WORKLOADS = "benchmarks.torch_workloads"
OURS = "smdebug_lite"
SAVED_STEPS, SAVED_TENSORS = 16, 300 * 162


@contextmanager
def _processes(settings: Settings) -> Iterator[tuple[Remote, Remote, Remote | None]]:
    """Ours, ours on one core, and smdebug's if its environment was named."""
    with ExitStack() as stack:
        python = settings.smdebug_python
        yield (
            stack.enter_context(Remote(WORKLOADS)),
            stack.enter_context(Remote(WORKLOADS, one_core=True)),
            stack.enter_context(Remote(WORKLOADS, python)) if python else None,
        )


def idle(settings: Settings) -> None:
    """Step time under save_all while no step is due, against the bare loop."""
    with _processes(settings) as (ours, _, theirs):
        for modules in (40, 400, 4000):
            arguments = settings.folder, modules, max(1, 2000 // modules)
            contenders = {
                "bare": ours.turn("idle", None, *arguments),
                "control": ours.turn("idle", None, *arguments),
                "ours": ours.turn("idle", OURS, *arguments),
            }
            rows = interleave(contenders, settings.rounds(150 if modules < 4000 else 40))
            cost, control = ratio(rows["ours"], rows["bare"]), ratio(rows["control"], rows["bare"])
            step_ms = np.median(rows["bare"][:, 0]) / arguments[2] * 1e3
            label = f"{modules} modules, {step_ms:.1f} ms a step"
            report(label, cost.show(), f"control {control.show()}", cost.at_most(1.02))
        if theirs:
            turns = {
                n: theirs.turn("idle", n or None, settings.folder, 400, 5) for n in ("", "smdebug")
            }
            rows = interleave(turns, settings.rounds(10))
            report("smdebug, 400 modules", ratio(rows["smdebug"], rows[""]).show())


def _added(settings: Settings, workload: str, per: int, unit: str, scale: float, less: int) -> None:
    """Time added to a whole run, divided by `per`."""
    with _processes(settings) as (ours, one_core, theirs):
        arguments = workload, settings.folder
        contenders = {
            "bare": ours.turn("record", None, *arguments),
            "control": ours.turn("record", None, *arguments),
            "smdebug_lite": ours.turn("record", OURS, *arguments),
            "bare, one core": one_core.turn("record", None, *arguments),
            "smdebug_lite, one core": one_core.turn("record", OURS, *arguments),
        }
        baselines = {"control": "bare", OURS: "bare", f"{OURS}, one core": "bare, one core"}
        if theirs:
            contenders["their bare"] = theirs.turn("record", None, *arguments)
            contenders["smdebug"] = theirs.turn("record", "smdebug", *arguments)
            baselines["smdebug"] = "their bare"
        rows = interleave(contenders, settings.rounds(7))
    added = {name: (rows[name] - rows[base])[:, 0] / per for name, base in baselines.items()}
    for name, seconds in added.items():
        background = np.median(rows[name][:, 1]) / per * scale
        report(
            name, estimate(seconds).show(unit, 1, scale), f"background CPU {background:.1f} {unit}"
        )
    if theirs:
        share = estimate(added[OURS], added["smdebug"], of=np.divide)  # Ours may measure 0 or less.
        report("ours against smdebug's", share.show(), share.at_most(1 / less))


def large(settings: Settings) -> None:
    """Time added per saved step of 100 MB, close() included."""
    _added(settings, "large", SAVED_STEPS, "ms", 1e3, less=8)


def small(settings: Settings) -> None:
    """Time added per tiny tensor, close() included."""
    _added(settings, "small", SAVED_TENSORS, "us", 1e6, less=10)


def stall(settings: Settings) -> None:
    """How long the training thread stalls on a saved step of 100 MB."""
    with Remote(WORKLOADS) as ours:
        turns = {how: ours.turn("stall", how, settings.folder) for how in ("none", "copy", OURS)}
        rows = interleave(turns, settings.rounds(9))
    stalls = {how: rows[how] - rows["none"] for how in ("copy", OURS)}
    for how, label in (("copy", "a plain copy into reused buffers"), (OURS, OURS)):
        inside, whole, _ = (estimate(column).show("ms", 1, 1e3) for column in stalls[how].T)
        report(label, inside, f"the whole step is longer by {whole}")
    cost = ratio(stalls[OURS], stalls["copy"])
    report("ours against the copy", cost.show(digits=2), cost.at_most(1.5))
    later = ratio(stalls[OURS][:, 2:], stalls["copy"][:, 2:])
    report("the same after the first saved step", later.show(digits=2))


def histograms(settings: Settings) -> None:
    """Time added per saved step of 100 MB with a histogram of each tensor."""
    with Remote(WORKLOADS) as ours:
        contenders = {
            "bare": ours.turn("record", None, "large", settings.folder),
            "smdebug_lite, with the values too": ours.turn(
                "record", OURS, "large", settings.folder, True
            ),
            "torch.utils.tensorboard": ours.turn("summary_writer", settings.folder),
        }
        rows = interleave(contenders, settings.rounds(3))
    for name in list(contenders)[1:]:
        report(name, estimate((rows[name] - rows["bare"])[:, 0] / SAVED_STEPS).show("ms", 1, 1e3))


def read(settings: Settings) -> None:
    """Opening a run and summing every value. Each library reads its own run from the page cache."""
    with Remote(WORKLOADS) as ours, ExitStack() as stack:
        readers = {OURS: ours}
        if settings.smdebug_python:
            readers["smdebug"] = stack.enter_context(Remote(WORKLOADS, settings.smdebug_python))
        for workload in ("large", "small"):
            contenders = {"plain reading": ours.turn("read_plainly", f"{settings.folder}-{OURS}")}
            for library, process in readers.items():
                process.call("record", library, workload, f"{settings.folder}-{library}")
                contenders[library] = process.turn("read", library, f"{settings.folder}-{library}")
            rows = interleave(contenders, settings.rounds(5))
            for name, results in rows.items():
                count = f"{results[0, 1]:.0f} values" if name in readers else ""
                report(f"{workload}: {name}", estimate(results[:, 0]).show("s"), count)
            if "smdebug" in rows:
                gain = ratio(rows["smdebug"], rows[OURS])
                report(f"{workload}: smdebug's against ours", gain.show(digits=1), gain.at_least(5))


def imports(settings: Settings) -> None:
    """Starting Python and importing, less the start alone."""

    def importing(module: str, python: str = sys.executable) -> Callable[[], Any]:
        command = [python, "-c", f"import {module}"]
        return lambda: timed(
            lambda: subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        )

    contenders = {module: importing(module) for module in ("sys", "numpy", "smdebug_lite.trials")}
    if settings.smdebug_python:
        contenders["smdebug.trials"] = importing("smdebug.trials", settings.smdebug_python)
    rows = interleave(contenders, settings.rounds(15))
    net = {module: rows[module] - rows["sys"] for module in list(contenders)[1:]}
    for module, results in net.items():
        report(module, estimate(results[:, 0]).show("ms", 0, 1e3))
    cost = ratio(net["smdebug_lite.trials"], net["numpy"])
    report("ours against numpy", cost.show(digits=2), cost.at_most(2))


def memory(settings: Settings) -> None:
    """Resident memory above the bare loop's, with every tensor of every step saved."""
    for workload, steps, cap in (("large", 30, 256), ("large", 30, 32), ("small", 20_000, 256)):
        with Remote(WORKLOADS) as ours:
            mebibytes = ours.call("memory", workload, settings.folder, steps, cap << 20)
        quarters = ", ".join(str(max(part)) for part in np.array_split(mebibytes, 4))
        report(f"{workload}, {steps} steps, cap {cap} MiB", f"peak by quarter: {quarters} MiB")


def distilgpt2(settings: Settings) -> None:
    """Six reductions of all weights and gradients every 10 steps; AdamW, 2 x 128 tokens."""
    with Remote(WORKLOADS) as ours:
        turns = {
            name: ours.turn("distilgpt2", name == OURS, settings.folder, 10)
            for name in ("bare", "control", OURS)
        }
        rows = interleave(turns, settings.rounds(5))
    cost = ratio(rows[OURS], rows["bare"])
    report("bare step", estimate(rows["bare"][:, 0] / 10).show("ms", 0, 1e3))
    report("control", ratio(rows["control"], rows["bare"]).show())
    report("whole run against the bare one", cost.show(), cost.at_most(1.02))
    wall, background, inside = rows[OURS].T
    share = estimate(wall / (wall - inside))
    report("from the time spent inside the hook", share.show(), share.at_most(1.02))
    report("background CPU per saved step", estimate(background).show("ms", 0, 1e3))


BENCHMARKS = [idle, large, stall, small, histograms, read, imports, memory, distilgpt2]
