"""Diagnosing a run again and again while it grows. This never runs in the job's own process."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Callable

from smdebug_lite.auto.telling import PATIENCE_SECONDS, Report, Teller
from smdebug_lite.rules.actions import why_not_to_stop
from smdebug_lite.rules.catalog import RuleSpec, build
from smdebug_lite.rules.diagnosis import RULE_NAMES, diagnose
from smdebug_lite.rules.engine import Engine
from smdebug_lite.rules.findings import Finding, Status
from smdebug_lite.rules.source import Source
from smdebug_lite.storage import incidents
from smdebug_lite.storage.stop_request import request_stop

_POLL_SECONDS = 0.5
_REMOTE_POLL_SECONDS = 10.0
# A look is followed by a rest this many times its CPU time, unless an incident comes first.
_REST_FACTOR = 40
_NICENESS = 10


class Follower:
    """Looks at one run, and asks its job to stop for a finding that is named in `stop_on`."""

    def __init__(self, run: str, stop_on: list[str]) -> None:
        self._source = Source(run, supervised=True)
        specs = [RuleSpec.parse(entry) for entry in stop_on if entry not in RULE_NAMES]
        self._detectors = [detector for spec in specs for detector in build(spec)]
        self._engine = Engine(self._source, self._detectors)
        self._stop_on = {entry.partition(":")[0] for entry in stop_on}
        self._seen = 0, 0

    def follow(self, job_is_gone: threading.Event, tell: Callable[[Report], None]) -> None:
        """Give `tell` a report whenever there is news, and a final one after the job's end."""
        with contextlib.suppress(AttributeError, OSError):
            os.nice(_NICENESS)
        due, pause = 0.0, _REMOTE_POLL_SECONDS if self._source.store.remote else _POLL_SECONDS
        while not job_is_gone.wait(pause):
            began = time.thread_time()
            # A failure that lasts is told with the final report.
            with contextlib.suppress(Exception):
                if time.monotonic() < due and self._incident_files() == self._seen[1]:
                    continue
                self._look(tell)
            due = time.monotonic() + _REST_FACTOR * (time.thread_time() - began)
        tell(self.conclude())

    def conclude(self) -> Report:
        """The final report."""
        try:
            self._engine.advance(job_is_gone=True)
            self._engine.finish()
            return self._report(self._findings(ended=True), final=True)
        except Exception as error:
            return Report(final=True, error=f"{type(error).__name__}: {error}")

    def _look(self, tell: Callable[[Report], None]) -> None:
        self._engine.advance()
        before, self._seen = self._seen, (len(self._source.trial.vitals()), self._incident_files())
        # Among several workers, one's silence may be the news.
        alone = len(self._source.run.vitals.workers()) < 2
        if self._seen == before and alone and not self._detectors:
            return
        findings = self._findings(ended=False)
        tell(self._report(findings, final=False))
        for finding in (f for root in findings for f in (root, *root.consequences)):
            named = finding.rule in self._stop_on and finding.status is Status.ISSUES_FOUND
            if named and self._is_of_running_job(finding):
                request_stop(self._source.store, f"stop_on names {finding.rule}.")
                self._stop_on = set()

    def _is_of_running_job(self, finding: Finding) -> bool:
        """A finding from before a resume stops nothing."""
        if finding.rule in RULE_NAMES:  # It counts training steps, and attempts count global ones.
            vitals = self._source.trial.vitals()
            step = next(iter(vitals.global_steps[vitals.steps == finding.step]), None)
            finding = dataclasses.replace(finding, step=step)
        return why_not_to_stop(self._source.store, finding) is None

    def _incident_files(self) -> int:
        return len(self._source.store.list(incidents.FOLDER))

    def _findings(self, ended: bool) -> list[Finding]:
        named = [detector.finding for detector in self._detectors if detector.finding]
        return [*diagnose(self._source.trial, ended), *named]

    def _report(self, findings: list[Finding], final: bool) -> Report:
        trial, asked_for = self._source.trial, [d.finding for d in self._detectors]
        unchecked = [
            f"{finding.rule} could not check. {finding.message}"
            for finding in findings
            if finding.status is Status.ERROR
            or (finding.status is Status.NOT_ENOUGH_DATA and finding in asked_for)
        ]
        return Report(
            final=final,
            steps=len(trial.vitals()),
            issues=[f.to_dict() for f in findings if f.status is Status.ISSUES_FOUND],
            unchecked=unchecked,
            judged=any(f.status is Status.NO_ISSUES_FOUND and f not in asked_for for f in findings),
            saved_batches=sorted({i.step for i in trial.incidents() if i.batch_saved}),
            skipped_captures=[
                i.step
                for i in trial.incidents()
                if i.kind == "non_finite" and i.evidence.get("bytes_not_saved")
            ],
        )


def main(run: str, jobs_stderr: str, *stop_on: str) -> None:
    """Write reports to standard output. A line on standard input says that the run has ended.

    A further one holds a `Teller`: the job cannot wait, so the verdict goes to its standard error.
    """
    ended, left, job = threading.Event(), threading.Event(), os.getppid()
    tellers: list[Teller] = []
    reports: list[Report] = []

    def listen() -> None:
        for line in sys.stdin:
            ended.set()
            if line.strip():
                tellers.append(Teller.decode(line))
                return left.set()
        os._exit(0)

    def outlive_no_job() -> None:
        while os.getppid() == job:  # A forked worker may hold our standard input open.
            time.sleep(0.5)
        time.sleep(PATIENCE_SECONDS if ended.is_set() and left.wait(1) else 0)
        os._exit(0)

    def tell(report: Report) -> None:
        reports[:] = [report]
        with contextlib.suppress(OSError):
            print(json.dumps(vars(report)), flush=True)

    for target in (listen, outlive_no_job):
        threading.Thread(target=target, daemon=True).start()
    Follower(run, list(stop_on)).follow(ended, tell)
    os.close(1)
    if left.wait() and jobs_stderr:
        os.dup2(int(jobs_stderr), 2)
        tellers[0].news(reports[0])
        tellers[0].conclude(reports[0])
    os._exit(0)
