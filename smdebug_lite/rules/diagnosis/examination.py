"""Running checks on a run as it is at one moment."""

from __future__ import annotations

import numpy as np

from smdebug_lite.core.vitals import EVALUATION, STEPS
from smdebug_lite.rules.detector import counted
from smdebug_lite.rules.diagnosis.causes import CHECKS, fold
from smdebug_lite.rules.diagnosis.chart import Chart, Check
from smdebug_lite.rules.diagnosis.progress import evaluations
from smdebug_lite.rules.findings import Finding, Status
from smdebug_lite.trials import Trial

DIAGNOSIS = "Diagnosis"
WATCH_IT = "Record the job with smdebug_lite.watch(model), or with `smdebug-lite run`."

_LEAST_STEPS = 20


class Examination:
    """Reads the run once, for any number of checks."""

    def __init__(self, trial: Trial, ended: bool) -> None:
        incidents, follower = trial.incidents(), trial._run.vitals
        follower.refresh()
        workers = sorted({*follower.workers(), *(incident.worker for incident in incidents)})
        self._charts = [Chart(trial, w, incidents, ended) for w in workers or ["worker_0"]]
        self.steps = len(self._charts[0].all_steps)

    def find(self, check: Check) -> Finding | None:
        """The check's issue; of several workers' the earliest."""
        charts = self._charts if check.per_worker else self._charts[:1]
        with np.errstate(all="ignore"):
            ready = [c for c in charts if len(c.steps) >= check.steps_needed(c.ended)]
            found = [finding for chart in ready if (finding := check.find(chart))]
        # A NaN reaches the other workers in their backward pass.
        passed_on = ("backward", "unknown")
        return min(
            found, key=lambda f: (f.step, f.evidence.get("phase") in passed_on), default=None
        )

    def lacks(self, check: Check) -> str | None:
        """What the check would need in order to judge, if it is missing."""
        chart = self._charts[0]
        if len(chart.steps) < (needed := max(check.steps_needed(chart.ended), 1)):
            return f"It takes {counted(needed, 'training step')}, and there are {len(chart.steps)}."
        if check.table == EVALUATION:
            few = len(evaluations(chart)[0]) < 5
            return "It takes the losses of 5 evaluations." if few else None
        if check.table != STEPS and len(getattr(chart, check.table)) < 5:
            return f"It takes 5 samples of the {check.table}."
        return None

    def verdict(self) -> list[Finding]:
        """See `diagnose`."""
        chart = self._charts[0]
        if found := [finding for check in CHECKS.values() if (finding := self.find(check))]:
            return fold(found)
        steps = counted(self.steps, "training step")
        if self.steps < _LEAST_STEPS:
            message = f"The run has {steps}, and a diagnosis takes {_LEAST_STEPS}."
            advice = "Train for longer." if self.steps else WATCH_IT
            return [Finding(DIAGNOSIS, Status.NOT_ENOUGH_DATA, message, advice)]
        message = f"Nothing wrong was found in {steps}{'' if chart.ended else ' so far'}."
        unchecked = {c.name: lack for c in CHECKS.values() if (lack := self.lacks(c))}
        if unchecked and chart.ended:
            message += f" There was too little to judge {', '.join(unchecked)}."
        saved = [i.step for c in self._charts for i in c.incidents_of("spike") if i.batch_saved]
        if saved:
            message += f" The batch of a brief spike was saved at step {saved[0]}"
            message += f", and {len(saved) - 1} more." if saved[1:] else "."
        evidence = {"steps": self.steps, "unchecked": unchecked, "batches_saved_at": saved}
        return [Finding(DIAGNOSIS, Status.NO_ISSUES_FOUND, message, evidence=evidence)]
