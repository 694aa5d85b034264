"""A worker that is slower than the others, step after step, so that they wait for it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from smdebug_lite.core.vitals import STEPS
from smdebug_lite.detectors.diagnosis.check import Check, Scope, longest_run
from smdebug_lite.detectors.diagnosis.histories import History, Table, in_runs, named
from smdebug_lite.detectors.findings import Finding

_WARM_UP = 5
_MAX_STEPS, _IN_A_ROW = 4096, 64
# A worker is late if it is behind on 12 of every 16 steps. A checkpoint now and then is not that.
_WINDOW, _LATE_IN_WINDOW = 16, 12
# A loader's workers deliver in bursts, so its waits are also judged for this many steps together.
_BURST = 8
# Less than this is a busy machine's doing.
_LEAST_SECONDS = 0.01
# By what share of a step it must usually be behind, and for how many steps.
_TIERS = ((0.25, _WINDOW), (0.1, 200))
_ADVICE = {
    "data": "Look at that worker's loader: its shard of the data, its disk, its free cores.",
    "forward": "Compare its batches' sizes, and its device's clock and heat, with the others'.",
    "backward": "Compare its batches' sizes, and its device's clock and heat, with the others'.",
    "optimizer": "Compare its share of the parameters, and its device, with the others'.",
    "inference": "Spread evaluation or rollouts evenly over the workers.",
    "other": "Look for work that only this rank does on every step, such as logging or saving.",
}


class _Lag(NamedTuple):
    place: int
    rows: slice
    seconds: float  # In all.
    only_data: bool


def _straggler(first: History) -> Finding | None:
    histories = [history for history in first.workers.latest if len(history.all_steps)]
    if len(histories) < 2:
        return None
    rows = first.workers.common_rows(
        histories, STEPS, lambda count: in_runs(count, _MAX_STEPS, _IN_A_ROW)[_WARM_UP:]
    )
    tables = [history.all_steps.only(own) for history, own in zip(histories, rows, strict=True)]
    if len(tables[0]) < _WINDOW:
        return None
    seconds, data = (np.array([_seconds(t, name) for t in tables]) for name in ("step", "data"))
    work = np.array([sum(_seconds(table, phase) for phase in _ADVICE) for table in tables])
    # Where the waits are not seen, they pass for work, and only the loader can be told from them.
    lags = _lags(work, seconds, only_data=False) or _lags(data, seconds, only_data=True)
    if not lags:
        spread = np.array([np.convolve(own, np.full(_BURST, 1 / _BURST), "same") for own in data])
        # On the first rank, a burst between steps may be its logging.
        lags = [lag for lag in _lags(spread, seconds, only_data=True, width=_BURST) if lag.place]
    if not lags:
        return None
    lags.sort(key=lambda lag: -lag.seconds)
    return _finding(histories, tables, lags)


def _seconds(table: Table, phase: str) -> np.ndarray:
    seconds = table[f"{phase}_seconds"]
    return np.where(np.isfinite(seconds), seconds, 0)


def _typical(values: np.ndarray) -> np.ndarray:
    """The lower median over workers: of two, the faster."""
    middle = (len(values) - 1) // 2
    return np.partition(values, middle, 0)[middle]


def _lags(work: np.ndarray, seconds: np.ndarray, only_data: bool, width: int = 1) -> list[_Lag]:
    """`width` is how many steps each value of `work` is the mean of."""
    behind, step = work - _typical(work), _typical(seconds)
    usual, total = np.median(step), step.sum()
    # Among uneven batches, some worker is late many times in a row by chance. A sign test leaves
    # that a probability of under 1%, over all workers and steps.
    least_score = math.sqrt(2 * math.log(100 * work.size / width))
    lags = []
    for place, own in enumerate(behind):
        for share, least_steps in _TIERS:
            late = own >= max(_LEAST_SECONDS, share * usual / 2)
            rows = _longest_stretch(late)
            count, lost = rows.stop - rows.start, float(own[rows].sum())
            if count < least_steps or lost < min(0.05 * total, 60):
                continue
            large = np.median(own[rows]) >= share * usual
            sure = (2 * late[rows].sum() - count) / math.sqrt(count * width) >= least_score
            # Workers that do not wait for each other are not held up.
            held_up = step[rows].sum() >= seconds[place, rows].sum() - lost / 2
            if large and sure and held_up:
                lags.append(_Lag(place, rows, lost, only_data))
                break
    return lags


def _longest_stretch(late: np.ndarray) -> slice:
    counts = np.convolve(late, np.ones(_WINDOW), "valid")
    start, end = longest_run(counts >= _LATE_IN_WINDOW)
    if start == end:
        return slice(0, 0)
    rows = start + np.flatnonzero(late[start : end + _WINDOW - 1])
    return slice(int(rows[0]), int(rows[-1]) + 1)


def _finding(histories: list[History], tables: list[Table], lags: list[_Lag]) -> Finding:
    place, rows, lost, only_data = lags[0]
    history, steps = histories[place], tables[place].steps[rows]
    means = {
        phase: np.array([_seconds(table, phase)[rows].mean() for table in tables])
        for phase in ("step", "communication", *_ADVICE)
        if f"{phase}_seconds" in history.vitals(STEPS).columns
    }
    phase = max(
        ("data",) if only_data else _ADVICE, key=lambda p: means[p][place] - _typical(means[p])
    )
    own, usual = means[phase][place], _typical(means[phase])
    step_seconds = max(float(_typical(means["step"])), lost / len(steps))
    share = lost / len(steps) / step_seconds
    doing = "waiting for data" if phase == "data" else f"in the {phase} phase"
    message = (
        f"{history.worker} holds the others up: it spends {own * 1e3:,.1f} ms a step {doing}, "
        f"where they spend {usual * 1e3:,.1f} ms. That costs {share:.0%} of a "
        f"{step_seconds * 1e3:,.1f} ms step, from step {steps[0]} to {steps[-1]}."
    )
    others = [histories[lag.place] for lag in lags[1:]]
    message += f" Also slow: {named(others)}." * bool(others)
    evidence = {
        "seconds": own,
        "usual_seconds": usual,
        "step_seconds": step_seconds,
        "share": share,
        "last_step": steps[-1],
        "also_slow": [other.worker for other in others[:20]],
    }
    if "communication" in means:
        evidence["communication_seconds"] = _typical(np.delete(means["communication"], place))
    return history.issue("Straggler", steps[0], phase, message, _ADVICE[phase], **evidence)


STRAGGLER = Check(
    "Straggler", "One worker holds the others up.", _straggler, 24, 100, scope=Scope.ACROSS
)
