"""The default diagnosis: a watched run's vitals go in, and the likeliest cause comes out first."""

from __future__ import annotations

import numpy as np

from smdebug_lite.rules.detector import counted
from smdebug_lite.rules.diagnosis import incidents
from smdebug_lite.rules.diagnosis.chart import Chart
from smdebug_lite.rules.findings import Finding, Status
from smdebug_lite.trials import Trial

__all__ = ["RULE_NAMES", "diagnose"]

DIAGNOSIS = "Diagnosis"
CHECKS = (incidents.NON_FINITE_ORIGIN, incidents.OUT_OF_MEMORY, incidents.STALL)
RULE_NAMES = tuple(check.name for check in CHECKS)


def diagnose(trial: Trial, ended: bool) -> list[Finding]:
    """The issues, root cause first; or one finding, named Diagnosis, that says there are none."""
    chart = Chart(trial, None, ended)
    with np.errstate(all="ignore"):
        found = [finding for check in CHECKS if (finding := check.find(chart))]
    if found:
        return found
    if not len(chart.all_steps):
        return [Finding(DIAGNOSIS, Status.NOT_ENOUGH_DATA, "No training step was recorded.")]
    message = f"Nothing wrong in {counted(len(chart.all_steps), 'step')}."
    return [Finding(DIAGNOSIS, Status.NO_ISSUES_FOUND, message)]
