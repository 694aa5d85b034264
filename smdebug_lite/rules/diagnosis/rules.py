"""The diagnosis as `check` runs it: whole, or a check at a time as a rule of the engine."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import ClassVar

from smdebug_lite.rules.detector import Detector, counted
from smdebug_lite.rules.diagnosis.causes import CHECKS
from smdebug_lite.rules.diagnosis.chart import Check
from smdebug_lite.rules.diagnosis.examination import WATCH_IT, Examination
from smdebug_lite.rules.findings import Finding
from smdebug_lite.rules.source import Source

# Following a long run takes at most about a tenth of a core.
_REST_FACTOR = 10
_CAPTURES = "captures"


def is_watched(source: Source) -> bool:
    """Whether the flight recorder writes this run. Its collection comes before its vitals."""
    source.run.vitals.refresh()
    return bool(source.run.vitals.workers()) or _CAPTURES in source.run.job.collections


class Pace:
    """Spaces out examinations by what they cost."""

    def __init__(self) -> None:
        self._began = self._next = 0.0

    def is_due(self) -> bool:
        """Whether to examine now. If so, call `rest` afterwards."""
        self._began = time.monotonic()
        return self._began >= self._next

    def rest(self) -> None:
        """The examination is over."""
        self._next = self._began + _REST_FACTOR * (time.monotonic() - self._began)


class _VitalsRule(Detector):
    check: ClassVar[Check]

    def set_up(self) -> None:
        self._pace = Pace()

    def caught_up(self) -> None:
        if not self.source.ended and self._pace.is_due():
            self.finish()
            self._pace.rest()

    def finish(self) -> None:
        self._examination = Examination(self.source.trial, self.source.ended)
        if found := self._examination.find(self.check):
            self.finding = replace(found, rule=self.name, part_of=self.part_of)

    def conclude(self) -> Finding:
        steps = self._examination.steps
        if lack := self._examination.lacks(self.check):
            return self.lacks(lack, "" if steps else WATCH_IT)
        return self.passes(f"Looked at the vitals of {counted(steps, 'training step')}.")


VITALS_RULES: tuple[type[Detector], ...] = tuple(
    type(name, (_VitalsRule,), {"check": check, "__doc__": check.summary})
    for name, check in CHECKS.items()
)
