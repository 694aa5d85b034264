"""Runs of the usual size and of ten times that: do time and memory grow faster than the job?"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Remote, Settings, interleave, ratio, report

OURS = "smdebug_lite"
# smdebug's time to open a run grows with the square of its steps. Past this, a ratio is a floor.
PATIENCE_SECONDS = 25


def _afresh(function: str, *args: Any, python: str = sys.executable) -> Any:
    """In a new process, so that its peak of memory is its own."""
    with Remote("benchmarks.size_workloads", python) as process:
        return process.call(function, *args)


def _show(label: str, figures: Any) -> None:
    share = [f"reads {share:.3%} of the tensors' bytes" for share in figures[2:]]
    report(label, f"{figures[0]:.3f} s", f"{figures[1]:.0f} MiB", *share)


def _measure(settings: Settings, steps: int, tensors: int) -> str:
    folder, size = f"{settings.folder}-{steps}-{tensors}", f"{steps:,} x {tensors:,}"
    _show(f"{size}: recording", _afresh("record", folder, steps, tensors, 16))
    turns = {
        "opening": partial(_afresh, "opening", OURS, folder, steps),
        "one tensor's history": partial(_afresh, "history", folder, "layer0.weight"),
    }
    for name, rows in interleave(turns, settings.rounds(3), warm_up=0).items():
        _show(f"{size}: {name}", np.median(rows, axis=0))
    return folder


def many_steps(settings: Settings) -> None:
    """10,000 and 100,000 saved steps of 10 small tensors. smdebug opens the same files."""
    for steps in (10_000, 100_000):
        folder = _measure(settings, steps, 10)
        if python := settings.smdebug_python:
            theirs = "smdebug", folder, steps, PATIENCE_SECONDS
            turns = {
                OURS: partial(_afresh, "opening", OURS, folder, steps),
                "smdebug": partial(_afresh, "opening", *theirs, python=python),
            }
            rows = interleave(turns, settings.rounds(2), warm_up=0)
            gain, seconds = ratio(rows["smdebug"], rows[OURS]), np.median(rows["smdebug"][:, 0])
            outcome = "given up after" if seconds >= PATIENCE_SECONDS else "opens in"
            report(f"smdebug: {outcome} {seconds:.1f} s", gain.show(digits=1), gain.at_least(10))


def many_tensors(settings: Settings) -> None:
    """100 saved steps of 1,000 and of 10,000 small tensors."""
    for tensors in (1_000, 10_000):
        _measure(settings, 100, tensors)


def huge_tensor(settings: Settings) -> None:
    """One tensor of 0.25 GiB and one of 2.5 GiB, which is past protobuf's limit."""
    for elements in (1 << 26, 10 << 26):
        folder, size = f"{settings.folder}-{elements}", f"{elements / (1 << 28):g} GiB"
        _show(f"{size}: recording", _afresh("record", folder, 1, 0, 0, elements))
        _show(f"{size}: reading", _afresh("history", folder, "large")[:2])


BENCHMARKS = [many_steps, many_tensors, huge_tensor]
