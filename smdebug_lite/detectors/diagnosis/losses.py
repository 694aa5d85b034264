"""A loss that goes up: for good, or for a moment."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from smdebug_lite.core.vitals import STEPS
from smdebug_lite.detectors.diagnosis.check import Check, first_window, in_blocks, medians
from smdebug_lite.detectors.diagnosis.histories import History, Table
from smdebug_lite.detectors.diagnosis.incidents import saved_note
from smdebug_lite.detectors.findings import Finding

_LASTING = 20  # A loss that is high for so many steps has diverged, and is no spike.
_HISTORY = 64
_SPIKES_EXAMINED = 500


@dataclass
class Curve:
    """One optimizer's losses. They are `steady` if the objective is fixed, so they should fall."""

    table: Table
    loss: np.ndarray
    steady: bool

    def level(self, start: int, end: int | None = None) -> float:
        """The median of a stretch."""
        return float(np.median(self.loss[start:end]))

    def fall(self) -> float:
        """By what share of its first values the loss has fallen, in the run's last quarter."""
        first = max(self.loss[:3].mean(), self.loss[:10].mean())
        return float(1 - self.loss[-max(len(self.loss) // 4, 1) :].mean() / first)


def curves(history: History) -> list[Curve]:
    """A curve for each optimizer that has losses."""
    several = [history.steps.with_loss(column) for column in history.named_losses]
    shared = np.concatenate([np.empty(0), *(table.steps for table in several)])
    alone = ((turn["has_loss"] == 1) & ~np.isin(turn.steps, shared) for turn in history.turns)
    tables = [*map(Table.only, history.turns, alone), *several]
    tables = [table for table in tables if len(table)]
    # Optimizers that follow each other are stages; ones that take turns are adversaries.
    ends = [(table.steps[0], table.steps[-1]) for table in tables]
    rivals = any(a[0] < b[1] and b[0] < a[1] for n, a in enumerate(ends) for b in ends[:n])
    steady = not rivals and not _makes_its_targets(history)
    return [Curve(t, t["loss"], steady and bool((t["loss"] >= 0).all())) for t in tables]


def is_stuck(history: History) -> bool:
    """Whether a loss that should fall has hardly done so."""
    return any(curve.steady and -1 < curve.fall() < 0.1 for curve in curves(history))


def _makes_its_targets(history: History) -> bool:
    """Rollouts, a teacher or a target network: calls without gradients that are no evaluation."""
    infers = history.all_steps["inference_seconds"] > 0
    if infers.sum() < 2 or history.workers.evaluations:
        return False
    return bool(infers[0] or infers.mean() > 0.5)


def _is_violent(history: History, curve: Curve) -> bool:
    """Whether one of the first updates changed most parameters by a tenth or more."""
    table = history.parameters
    ratios = table["update_ratio"][np.isin(table.steps, curve.table.steps[:3])]
    return bool((medians(np.where(np.isfinite(ratios), ratios, np.nan).T) > 0.1).any())


def _start(history: History, curve: Curve) -> float:
    """The size of the loss before training changed it. One batch says little, but may have to."""
    sizes = np.abs(curve.loss[:5])
    soaring = len(sizes) > 2 and (sizes[1:] > 2 * sizes[:-1]).all()
    return float(
        sizes[0] if sizes[0] and (soaring or _is_violent(history, curve)) else sizes.mean()
    )


def _divergence(history: History) -> Finding | None:
    for curve in curves(history):
        if (start := _start(history, curve)) and (found := _rise(history, curve, start)):
            return _diverged(history, curve, *found)
    return None


def _rise(history: History, curve: Curve, start: float) -> tuple[int, str] | None:
    """A row at which the loss is too high for good, and what became of it."""
    loss, steps = curve.loss, curve.table.steps
    # Without a fixed objective, a loss may grow a long way, and may start near zero.
    high = loss > (3 * start if curve.steady else 1000 * max(start, 0.1))
    for incident in history.incidents_of("non_finite")[:1]:
        end = int(np.searchsorted(steps, incident.step, "right"))
        last = loss[max(end - 3, 0) : end]
        if incident.phase != "batch" and (last > (10 if curve.steady else 100) * start).any():
            row = end - len(last) + int(np.argmax(last))
            return row, f"by step {incident.step} it had overflowed"
    lasting = first_window(high, _LASTING, _LASTING - 2)
    if lasting is not None and not _is_drift(history, curve, lasting, start):
        return lasting, f"it stayed high for {_LASTING} steps or more"
    ends_high = len(loss) > 5 and high[-5:].all() and curve.level(-5) > 10 * start
    if history.ended and ends_high and not _is_drift(history, curve, len(loss) - 5, start):
        return len(loss) - 5, "the run ended there"
    if not curve.steady:
        return None
    if len(loss) < 3 * _LASTING:
        start = min(start, curve.level(0, 5))  # The blow-up may have begun within those steps.
        final = curve.level(-max(len(loss) // 4, 1))
        is_lost = len(loss) >= _LASTING and final > 0.8 * start > 0 and loss.max() > 10 * start
        outcome = f"it ended at {final:.4g}, which is no better than the start"
        return (int(np.argmax(loss > 3 * start)), outcome) if is_lost and history.ended else None
    # A blow-up may also kill the units, and leave the loss at the level of a guess.
    levels = np.median(in_blocks(loss, _LASTING), 1)
    best, final = float(levels.min()), curve.level(-2 * _LASTING)
    fell_back = None
    if best < 0.4 * start and final > best + 0.7 * (start - best):
        fell_back = int(np.flatnonzero(levels < (best + final) / 2)[-1] + 1) * _LASTING
    elif final > 0.8 * start and loss[:_LASTING].max() > 5 * max(start, final):
        quiet = np.quantile(loss[-2 * _LASTING :], 0.9) < 2 * final
        fell_back = int(np.argmax(high)) if quiet else None
    above = final > 1.5 * start and np.quantile(loss[-2 * _LASTING :], 0.1) > start
    if fell_back is None and above and _is_violent(history, curve):
        fell_back = int(np.argmax(loss > 1.5 * start))
    if fell_back is not None and (history.ended or len(loss) - fell_back > 500):
        return min(fell_back, len(loss) - 1), f"it has not recovered, and is now {final:.4g}"
    return None


def _is_drift(history: History, curve: Curve, row: int, start: float) -> bool:
    """Whether the loss crept up while the model stayed calm, as a sum over longer episodes does."""
    sizes = np.fmax.reduce(history.activations["abs_max"], 1, initial=0)
    if not len(sizes) or sizes.max() > 10 * sizes[0] or _is_violent(history, curve):
        return False
    before = curve.level(max(row - _LASTING, 0), row) if row else start
    return curve.level(row, row + 5) < 10 * before and curve.level(-5) < 1000 * start


def _diverged(history: History, curve: Curve, row: int, outcome: str) -> Finding:
    loss, rates = curve.loss, curve.table["learning_rate"]
    before = in_blocks(loss[:row], 10)
    usual = float(np.median(before, 1).min()) if len(before) > 1 else float(loss[0])
    usual = float(loss[0]) if usual > 3 * loss[0] > 0 else usual  # It soared from the first step.
    calm = np.flatnonzero(loss[:row] <= usual + 2 * abs(usual))
    onset = int(calm[-1]) + 1 if len(calm) else min(row, 1)
    peak, rate, earlier = loss[onset:].max(), rates[onset], rates[max(onset - _LASTING, 0)]
    message = f"The loss rose from {usual:.4g} to as much as {peak:.4g}, and {outcome}."
    if rate > 2 * earlier:
        message += f" The learning rate had just risen from {earlier:.3g} to {rate:.3g}."
    elif rate == rate:
        message += f" The learning rate was {rate:.3g}."
    step = curve.table.steps[onset]
    message += _capture_near(history, step, _LASTING)
    advice = "Lower the learning rate, warm it up, or clip the gradients. Check the inputs' scale."
    evidence = {"usual_loss": usual, "peak_loss": peak, "learning_rate": rate}
    evidence["first_loss"] = loss[0]
    return history.issue("Divergence", step, "optimizer", message, advice, **evidence)


def _loss_spike(history: History) -> Finding | None:
    for curve in curves(history):
        if not (rows := _spikes(curve, history.ended)):
            continue
        row, steps = rows[0], curve.table.steps[rows]
        value, usual = curve.loss[row], curve.level(max(row - _HISTORY, 0), row)
        levels = np.median(in_blocks(curve.loss[row + 1 :], 5), 1)
        recovered = (levels <= usual + 2 * abs(usual)).any() or not curve.steady
        if not (recovered or history.ended):  # It may yet prove to be a divergence.
            continue
        message = f"The loss jumped to {value:.4g}, from about {usual:.4g}"
        message += ", and came down again." if recovered else ", and has not returned to that."
        if len(rows) > 1:
            message += f" It also did at step {', '.join(map(str, steps[1:4]))}."
        message += _capture_near(history, steps[0], 2)
        advice = "Look at that step's batch for bad inputs or labels, and clip the gradients."
        evidence = {"loss": value, "usual_loss": usual, "steps": steps[:20]}
        finding = history.issue("LossSpike", steps[0], "loss", message, advice, **evidence)
        return _with_worker(history, finding, value - usual)
    return None


def _with_worker(history: History, spike: Finding, rise: float) -> Finding:
    """Name the worker whose batch it was, if most of the mean's rise comes from one."""
    losses = {
        other.worker: np.fmax.reduce(other.all_steps["loss"][at])
        for other in history.workers.histories
        if (at := other.vitals(STEPS).steps == spike.step).any()
    }
    values = np.nan_to_num(list(losses.values()))
    if len(values) < 2 or values.max() - np.sort(values)[-2] < rise * len(values) / 2:
        return spike
    worker = list(losses)[int(values.argmax())]
    message = f"{spike.message} It came from {worker}, whose own loss was {values.max():.4g}."
    return replace(spike, worker=worker, message=message)


def _spikes(curve: Curve, ended: bool) -> list[int]:
    loss = curve.loss
    recent, width = np.abs(loss), 1
    while width < _HISTORY:  # The largest of the latest values, at each row.
        recent[width:] = np.maximum(recent[width:], recent[:-width])
        width *= 2
    record, start = np.maximum.accumulate(np.abs(loss)), loss[:5].mean()
    rows: list[int] = []
    candidates = np.flatnonzero((loss[1:] > 1.5 * recent[:-1]) & (loss[1:] > start / 4)) + 1
    for row in candidates[candidates >= _LASTING][:_SPIKES_EXAMINED].tolist():
        value, after = loss[row], loss[row + 1 : row + 1 + _LASTING]
        if (rows and row - rows[-1] < _LASTING) or (len(after) < _LASTING and not ended):
            continue
        stands_out = value > (5 if curve.steady else 100) * record[row - 1]
        if curve.steady and not stands_out:
            # On a scale of logarithms, where the noise of small batches is wide.
            logs = np.log(np.maximum(loss[max(row - _HISTORY, 0) : row], 1e-30))
            low, middle, top = np.quantile(logs, [0.16, 0.5, 0.84])
            factor, noise = np.log(value) - middle, (top - low) / 2
            stands_out = value > start and factor > max(4.5 * noise, np.log(3))
            stands_out |= factor > max(15 * noise, np.log(2))
        if stands_out and len(after) and np.median(after[-5:]) < value / 1.5:
            rows.append(row)
    return rows


def _zero_loss(history: History) -> Finding | None:
    for curve in curves(history):
        # Centred advantages give a loss of 0 too, but they come from rollouts, and have a gradient.
        learns = not curve.steady and (curve.table["gradient_norm"] > 0).any()
        if len(curve.loss) >= 5 and not (curve.loss.any() or learns):
            message = f"The loss is exactly 0 on all {len(curve.loss):,} steps, from the first."
            advice = (
                "Look for a softmax over one unit, labels that are all masked, or an output that "
                "is compared with itself."
            )
            return history.issue("ZeroLoss", curve.table.steps[0], "loss", message, advice)
    return None


def _capture_near(history: History, step: int, reach: int) -> str:
    near = [i for i in history.incidents_of("spike") if abs(i.step - step) <= reach]
    return saved_note(near[0]) if near else ""


DIVERGENCE = Check("Divergence", "The loss rose, and stayed up or overflowed.", _divergence, 1)
ZERO_LOSS = Check("ZeroLoss", "The loss is exactly 0 from the first step.", _zero_loss, 5, 20)
LOSS_SPIKE = Check("LossSpike", "The loss jumped far out of its noise.", _loss_spike, _LASTING + 2)
