"""The diagnosis as rules of the engine: whole, or a check at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from smdebug_lite.core.log import logger
from smdebug_lite.detectors.detector import Detector, counted
from smdebug_lite.detectors.diagnosis.causes import CHECKS
from smdebug_lite.detectors.diagnosis.check import Check
from smdebug_lite.detectors.diagnosis.examination import WATCH_IT, Examination
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.detectors.following import Pace
from smdebug_lite.exceptions import SMDebugError

RULE_NAMES = tuple(CHECKS)

# Following a long run takes at most about a tenth of a core.
_REST_FACTOR = 10


class _OfVitals(Detector):
    """Examines the vitals as they grow, and all of them at the end."""

    def set_up(self) -> None:
        self.pace = Pace(_REST_FACTOR)

    def caught_up(self) -> None:
        if self.source.is_followed and not self.source.ended and self.pace.is_due():
            with self.pace.working():
                self.examine(Examination(self.source.run, ended=False))

    def finish(self) -> None:
        self.source.run.vitals.hold_all()
        self.examine(Examination(self.source.run, self.source.ended))

    def examine(self, examination: Examination) -> None:
        """Take in the run as it is now."""
        raise NotImplementedError


class Diagnosis(_OfVitals):
    """The root causes, each with its consequences; or one finding, that there are none.

    Until the job has ended, it leaves out what the rest of the run could easily take back.
    """

    def set_up(self) -> None:
        super().set_up()
        self._verdict: list[Finding] = []
        self._told: set[str] = set()

    def caught_up(self) -> None:
        try:
            super().caught_up()
        except (OSError, SMDebugError):  # If it lasts, it is told at the end.
            logger.debug("The run cannot be examined at present.", exc_info=True)

    def examine(self, examination: Examination) -> None:
        self._verdict = examination.verdict()
        for finding in self._verdict:
            if finding.status is Status.ISSUES_FOUND:
                self.announce(finding)

    def announce(self, finding: Finding) -> None:
        if finding.rule not in self._told:
            self._told.add(finding.rule)
            self.tell(finding)

    def conclude(self) -> Finding:
        return self._verdict[0]

    def findings(self) -> list[Finding]:
        has_failed = self.finding and self.finding.status is Status.ERROR
        return super().findings() if has_failed else self._verdict


class _OneCheck(_OfVitals):
    check: ClassVar[Check]

    def examine(self, examination: Examination) -> None:
        self._steps, self._lack = examination.steps, examination.lacks(self.check)
        if found := examination.find(self.check):
            self.finding = replace(found, rule=self.name, part_of=self.part_of)

    def conclude(self) -> Finding:
        if self._lack:
            return self.lacks(self._lack, "" if self._steps else WATCH_IT)
        return self.passes(f"Looked at the vitals of {counted(self._steps, 'training step')}.")


VITALS_RULES: tuple[type[Detector], ...] = tuple(
    type(name, (_OneCheck,), {"check": check, "__doc__": check.summary})
    for name, check in CHECKS.items()
)
