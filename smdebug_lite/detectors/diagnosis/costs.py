"""Time and memory that the job wastes."""

from __future__ import annotations

import numpy as np

from smdebug_lite.detectors.diagnosis.check import Check, Scope, in_blocks
from smdebug_lite.detectors.diagnosis.histories import History, Table
from smdebug_lite.detectors.findings import Finding

_WARM_UP = 5
_PHASES = ("data", "forward", "backward", "optimizer", "other")
# Below these, a wait is the slicing of a batch, and a pause is a busy machine's or a collector's.
_LEAST_WAIT_SECONDS = 0.004
_LEAST_PAUSE_SECONDS = 0.2
_MIB = 1 << 20
_STRETCHES = 8


def _ordinary(history: History, table: Table) -> Table:
    """Without the first steps, those that held an evaluation or rollouts, and those we slowed."""
    infers = table["inference_seconds"] > 0
    kept = np.isfinite(table["step_seconds"]) & (~infers | (infers.mean() > 0.9))
    kept[:_WARM_UP] = False
    for incident in history.incidents:
        profiled = incident.evidence.get("profiled_steps") or []
        kept &= ~np.isin(table.steps, [*profiled, *(step + 1 for step in profiled)])
    return table.only(kept)


def _own_seconds(table: Table) -> np.ndarray:
    return table["step_seconds"] - np.nan_to_num(table["recorder_seconds"])


def _input_bound(history: History) -> Finding | None:
    if not (history.all_steps["data_seconds"] >= _LEAST_WAIT_SECONDS).any():
        return None
    table = _ordinary(history, history.steps)
    if len(table) < 16:
        return None
    waits, seconds = np.nan_to_num(table["data_seconds"]), _own_seconds(table)
    # Workers deliver in bursts, so shares are of eight steps together.
    shares = in_blocks(waits, 8).sum(1) / in_blocks(seconds, 8).sum(1)
    long_waits = (waits >= _LEAST_WAIT_SECONDS).mean() >= 0.45 or (waits >= 0.05).mean() >= 0.12
    if not long_waits or not (share := float(np.median(shares))) >= 0.4:
        return None
    message = (
        f"The job waits for data {share:.0%} of the time: {waits.mean() * 1e3:,.1f} ms of a "
        f"{seconds.mean() * 1e3:,.1f} ms step."
    )
    advice = "Load in more workers, prefetch, or do the preprocessing once and keep its result."
    step = table.steps[np.argmax(waits >= _LEAST_WAIT_SECONDS)]
    evidence = {"share": share, "data_seconds": waits.mean(), "step_seconds": seconds.mean()}
    return history.issue("InputBound", step, "data", message, advice, **evidence)


def _slow_steps(history: History) -> Finding | None:
    if (history.all_steps["step_seconds"] >= _LEAST_PAUSE_SECONDS).sum() < 3:
        return None
    for table in (_ordinary(history, turn) for turn in history.turns):
        if len(table) < 20:
            continue
        seconds = _own_seconds(table)
        usual, high = np.quantile(seconds, [0.5, 0.85])
        for phase in _PHASES:
            own = np.nan_to_num(table[f"{phase}_seconds"])
            lost = own - np.median(own)
            slow = np.flatnonzero(lost >= max(_LEAST_PAUSE_SECONDS, 4 * high))
            if phase in ("data", "other"):  # Checkpoints and new epochs come by a schedule.
                slow = slow[~_scheduled(table.steps[slow])]
            if len(slow) < 3 or lost[slow].sum() < 0.1 * seconds.sum():
                continue
            steps, share = table.steps[slow], lost[slow].sum() / seconds.sum()
            message = (
                f"{len(slow)} steps took about {np.median(seconds[slow]):.3g} s, where most take "
                f"{usual:.3g} s. They lost {share:.0%} of the time, in the {phase} phase. "
                f"The first are {', '.join(map(str, steps[:3]))}."
            )
            advice = "See what sets them apart: a large batch, a slow read, or a recompilation."
            evidence = {"steps": steps[:20], "usual_seconds": usual, "share": share}
            return history.issue("SlowSteps", steps[0], phase, message, advice, **evidence)
    return None


def _scheduled(steps: np.ndarray) -> np.ndarray:
    """Which of these steps recur at a fixed distance, in steps or about so in time."""
    gaps = np.diff(steps)
    if len(gaps) < 2 or gaps.std() < 0.1 * gaps.mean() or np.gcd.reduce(gaps) >= 10:
        return np.ones(len(steps), bool)
    scheduled = np.zeros(len(steps), bool)
    distances, counts = np.unique(np.concatenate([gaps, gaps[1:] + gaps[:-1]]), return_counts=True)
    for period in distances[np.argsort(-counts)[:8]]:
        middles = steps[np.isin(steps - period, steps) & np.isin(steps + period, steps)]
        scheduled |= np.isin(steps, [middles - period, middles, middles + period])
    return scheduled


def _growing_memory(history: History) -> Finding | None:
    # The first quarter is left to caches and allocators.
    table = history.all_steps.only(history.all_steps.latest(0.75))
    for column, where in (("device_memory_bytes", "device memory"), ("memory_bytes", "memory")):
        measured = np.isfinite(table[column])
        used, steps = table[column][measured], table.steps[measured]
        if not (width := len(used) // _STRETCHES):
            continue
        stretches = in_blocks(used[-width * _STRETCHES :], width)
        floors, swing = stretches.min(1), np.median(np.ptp(stretches, 1))
        rises, growth = np.diff(floors), floors[-1] - floors[0]
        per_step = growth / max(steps[-width] - steps[-width * _STRETCHES], 1)
        even = rises > 0.3 * rises.mean()
        # The recorder's own buffers take far less than 8 KiB a step.
        large = growth >= (12 if history.ended else 256) * _MIB and per_step >= 8192
        if large and growth > 2 * swing and even.sum() >= len(rises) - 1 and even[-2:].any():
            message = (
                f"The job's {where} grows by {per_step / _MIB:.3g} MiB a step, and has reached "
                f"{used[-1] / _MIB:,.0f} MiB."
            )
            advice = "Look for a list that keeps tensors or their graph. Keep loss.item() instead."
            evidence = {"bytes_per_step": per_step, "bytes": used[-1]}
            return history.issue("GrowingMemory", steps[0], where, message, advice, **evidence)
    return None


INPUT_BOUND = Check(
    "InputBound", "Steps mostly wait for data.", _input_bound, 24, 200, scope=Scope.WORKER
)
SLOW_STEPS = Check(
    "SlowSteps", "Some steps take many times the usual.", _slow_steps, 30, 1000, scope=Scope.WORKER
)
GROWING_MEMORY = Check(
    "GrowingMemory", "Memory grows with every step.", _growing_memory, 40, 200, scope=Scope.WORKER
)
