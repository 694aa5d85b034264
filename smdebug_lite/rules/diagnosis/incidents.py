"""Findings from what the recorder looked into as it happened."""

from __future__ import annotations

from smdebug_lite.core.vitals import Incident
from smdebug_lite.rules.diagnosis.chart import Chart, Check
from smdebug_lite.rules.findings import Finding
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.store import LocalStore

_NON_FINITE_ADVICE = {
    "batch": "Find where the data gets it: a missing entry, or a division in preprocessing.",
    "forward": "Guard that operation with an epsilon or a clamp, or compute it in float32.",
    "loss": "Use a loss that takes logits, guard its log or division, and check the labels.",
    "backward": "Look for sqrt, log, a norm or a division at 0, also in a branch of `where`.",
    "optimizer": "Check the optimizer's eps and learning rate, and keep its state in float32.",
}
_UNKNOWN_ADVICE = "Check the weights that were loaded, and any code that writes to them."


def saved_note(incident: Incident) -> str:
    """A sentence, with a space before it, on what was captured; or nothing."""
    if not incident.saved:
        return ""
    what = "The batch was" if incident.batch_saved else "Tensors, but not the batch, were"
    return f" {what} saved: see trial.incidents()."


def _from(chart: Chart, rule: str, incident: Incident, advice: str, more: str = "") -> Finding:
    evidence = {**incident.evidence, "phase": incident.phase, "batch_saved": incident.batch_saved}
    if incident.saved:
        evidence["saved_at"] = incident.saved_at
    message = incident.message + more + saved_note(incident)
    where = incident.where or incident.phase
    return chart.issue(rule, incident.step, where, message, advice, **evidence)


def _non_finite_origin(chart: Chart) -> Finding | None:
    for incident in chart.incidents_of("non_finite"):
        advice = _NON_FINITE_ADVICE.get(incident.phase or "", _UNKNOWN_ADVICE)
        return _from(chart, "NonFiniteOrigin", incident, advice)
    return None


def _out_of_memory(chart: Chart) -> Finding | None:
    # A script that searches for its largest batch runs out of memory, and then trains.
    for incident in reversed(chart.incidents_of("out_of_memory")):
        gave_up = chart.ended and not _went_on(chart, incident)
        if incident.evidence.get("fatal") or gave_up:
            advice = "Use smaller batches with gradient accumulation, or cap the inputs' length."
            return _from(chart, "OutOfMemory", incident, advice)
    return None


def _stall(chart: Chart) -> Finding | None:
    for incident in chart.incidents_of("stall"):
        went_on = _went_on(chart, incident)
        # A long pause between steps may be a checkpoint, or the script's work after training.
        if incident.evidence.get("between_steps") and (went_on or not _was_cut_off(chart)):
            continue
        more = " It went on later." * went_on + " Every thread's stack is in incidents/."
        advice = "See in the stacks what it waits for: a lock, a data worker, or another rank."
        return _from(chart, "Stall", incident, advice, more)
    return None


def _went_on(chart: Chart, incident: Incident) -> bool:
    return bool((chart.all_steps.steps > incident.step).any())


def _was_cut_off(chart: Chart) -> bool:
    """Whether the job is over, and did not come to its own end."""
    attempts = [a for a in read_attempts(LocalStore(chart.trial.path)) if a.worker == chart.worker]
    killed = bool(attempts) and attempts[-1].end_us is None
    return chart.ended and (killed or bool(chart.incidents_of("crash")))


NON_FINITE_ORIGIN = Check(
    "NonFiniteOrigin", "Where a NaN or an infinity began.", _non_finite_origin, per_worker=True
)
OUT_OF_MEMORY = Check("OutOfMemory", "The job ran out of memory.", _out_of_memory, per_worker=True)
STALL = Check("Stall", "The job stood still.", _stall, per_worker=True)
