"""`check`: rules on a run, finished or running, in this process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from smdebug_lite.rules.actions import Dispatcher, as_actions
from smdebug_lite.rules.catalog import actions_of, as_specs, build
from smdebug_lite.rules.detector import Detector
from smdebug_lite.rules.diagnosis import diagnose
from smdebug_lite.rules.diagnosis.rules import Pace, is_watched
from smdebug_lite.rules.engine import POLL_SECONDS, Engine, OnProgress
from smdebug_lite.rules.findings import Finding, Status, by_weight
from smdebug_lite.rules.source import Source
from smdebug_lite.trials import Trial


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `check`, with the answers from what had been seen by then."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__()
        self.findings = findings


def check(
    run: str | os.PathLike[str] | Trial,
    rules: Any = None,
    *,
    follow: bool = False,
    actions: Any = None,
    profiler_dir: str | os.PathLike[str] | None = None,
    on_finding: Callable[[Finding], None] | None = None,
    on_progress: OnProgress | None = None,
) -> list[Finding]:
    """Run rules on a run, and return a finding for each: issues first, the earliest leading.

    With no `rules`, a run that was watched gets the diagnosis instead, root cause first.
    `rules` is one or a list of: text as `--rule` takes it, a subclass of `Rule`, a `RuleSpec`, or a
    rule of `smdebug_lite.debugger`. With `follow`, it waits for the run to appear and returns once
    the job has ended or every rule has fired. `actions` run for each rule that finds issues.
    `on_finding` gets each finding as soon as there is one, and `on_progress` the saved steps done
    and their number. `profiler_dir` is the profiler's output, if that is not in the run.
    """
    specs = as_specs(rules)
    to_do = {d: actions_of(spec, d, actions) for spec in specs for d in build(spec)}
    source = Source(run, profiler_dir)
    if not follow:
        source.require_data()
    dispatcher = Dispatcher(source.path)

    def deliver(detector: Detector, finding: Finding) -> None:
        dispatcher.start(finding, to_do[detector])
        if on_finding:
            on_finding(finding)

    engine = Engine(source, list(to_do), deliver, on_progress)
    try:
        while not (watched := rules is None and is_watched(source)):
            engine.advance()
            if not follow or (engine.done and not (rules is None and is_watched(source))):
                break
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        if not follow:
            raise
        raise Interrupted(by_weight(dispatcher.finish(engine.finish()))) from None
    if watched:
        return _diagnose(source, follow, dispatcher, actions, on_finding or (lambda finding: None))
    return by_weight(dispatcher.finish(engine.finish()))


def _diagnose(
    source: Source,
    follow: bool,
    dispatcher: Dispatcher,
    actions: Any,
    on_finding: Callable[[Finding], None],
) -> list[Finding]:
    told: dict[str, Finding] = {}
    pace = Pace()

    def examine() -> list[Finding]:
        findings = diagnose(source.trial, source.ended)
        for finding in findings:
            if finding.status is Status.ISSUES_FOUND and finding.rule not in told:
                told[finding.rule] = finding
                dispatcher.start(finding, as_actions(actions))
                on_finding(finding)
        return findings

    def with_actions(findings: list[Finding]) -> list[Finding]:
        outcomes = {finding.rule: finding.actions for finding in dispatcher.finish(told.values())}
        return [replace(finding, actions=outcomes.get(finding.rule, ())) for finding in findings]

    source.refresh()
    try:
        while follow and not source.ended:
            if pace.is_due():
                examine()
                pace.rest()
            time.sleep(POLL_SECONDS)
            source.refresh()
    except KeyboardInterrupt:
        raise Interrupted(with_actions(examine())) from None
    findings = examine()
    if findings[0].status is not Status.ISSUES_FOUND:
        on_finding(findings[0])
    return with_actions(findings)
