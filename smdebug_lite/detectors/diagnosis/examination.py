"""Running checks on a run as it is at one moment."""

from __future__ import annotations

import numpy as np

from smdebug_lite.core.vitals import EVALUATION, FINGERPRINT, PARAMETERS, STEPS
from smdebug_lite.detectors.detector import counted
from smdebug_lite.detectors.diagnosis.causes import CHECKS, fold
from smdebug_lite.detectors.diagnosis.check import Check, Scope
from smdebug_lite.detectors.diagnosis.histories import Workers
from smdebug_lite.detectors.diagnosis.progress import evaluations
from smdebug_lite.detectors.diagnosis.replicas import REPLICA_DRIFT
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.trials.run import Run

DIAGNOSIS = "Diagnosis"
WATCH_IT = "Record the job with smdebug_lite.watch(model), or with `smdebug-lite run`."

_LEAST_STEPS = 20


class Examination:
    """Reads the run once, for any number of checks."""

    def __init__(self, run: Run, ended: bool) -> None:
        self._workers = Workers(run, ended)
        self._histories = self._workers.histories
        self.steps = max(len(history.all_steps) for history in self._histories)

    def find(self, check: Check) -> Finding | None:
        """The check's issue; of several workers' the earliest."""
        with np.errstate(all="ignore"):
            histories = self._histories if check.scope is Scope.WORKER else self._workers.speakers
            ready = [c for c in histories if len(c.steps) >= check.steps_needed(c.ended)]
            if check.scope in (Scope.JOB, Scope.ACROSS):
                del ready[1:]
            found = [finding for history in ready if (finding := check.find(history))]
        return min(found, key=lambda finding: finding.step or 0, default=None)

    def lacks(self, check: Check) -> str | None:
        """What the check would need in order to judge, if it is missing."""
        history = self._workers.speakers[0]
        if check.scope is Scope.ACROSS and len(self._workers.latest) < 2:
            return "It takes a job of several workers."
        if check is REPLICA_DRIFT and FINGERPRINT not in history.vitals(PARAMETERS).columns:
            return "It takes the fingerprints of weights that PyTorch ranks record."
        if len(history.steps) < (needed := max(check.steps_needed(history.ended), 1)):
            return (
                f"It takes {counted(needed, 'training step')}, and there are {len(history.steps)}."
            )
        if check.table == EVALUATION:
            few = len(evaluations(history)[0]) < 5
            return "It takes the losses of 5 evaluations." if few else None
        if check.table != STEPS and len(getattr(history, check.table)) < 5:
            return f"It takes 5 samples of the {check.table}."
        return None

    def verdict(self) -> list[Finding]:
        """See `Diagnosis`."""
        history = self._histories[0]
        if found := [finding for check in CHECKS.values() if (finding := self.find(check))]:
            return fold(found)
        steps = counted(self.steps, "training step")
        if self.steps < _LEAST_STEPS:
            message = f"The run has {steps}, and a diagnosis takes {_LEAST_STEPS}."
            advice = "Train for longer." if self.steps else WATCH_IT
            return [Finding(DIAGNOSIS, Status.NOT_ENOUGH_DATA, message, advice)]
        several = len(self._workers.latest) > 1
        steps += f" of {len(self._workers.latest):,} workers" * several
        message = f"Nothing wrong was found in {steps}{'' if history.ended else ' so far'}."
        checks = (check for check in CHECKS.values() if several or check.scope is not Scope.ACROSS)
        unchecked = {check.name: lack for check in checks if (lack := self.lacks(check))}
        if unchecked and history.ended:
            message += f" There was too little to judge {', '.join(unchecked)}."
        spikes = (i for c in self._histories for i in c.incidents_of("spike"))
        saved = sorted({spike.step for spike in spikes if spike.batch_saved})
        if saved:
            message += f" The batch of a brief spike was saved at step {saved[0]}"
            message += f", and {len(saved) - 1} more." if saved[1:] else "."
        evidence = {"steps": self.steps, "unchecked": unchecked, "batches_saved_at": saved}
        return [Finding(DIAGNOSIS, Status.NO_ISSUES_FOUND, message, evidence=evidence)]
