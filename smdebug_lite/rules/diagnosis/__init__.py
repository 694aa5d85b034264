"""The default diagnosis: a watched run's vitals go in, and the likeliest cause comes out first."""

from __future__ import annotations

from smdebug_lite.rules.diagnosis.causes import CHECKS
from smdebug_lite.rules.diagnosis.examination import Examination
from smdebug_lite.rules.findings import Finding
from smdebug_lite.trials import Trial

__all__ = ["RULE_NAMES", "diagnose"]

RULE_NAMES = tuple(CHECKS)


def diagnose(trial: Trial, ended: bool) -> list[Finding]:
    """The root causes, each with its consequences; or one finding, Diagnosis, that there are none.

    Until the job has `ended`, it leaves out what the rest of the run could easily take back.
    """
    return Examination(trial, ended).verdict()
