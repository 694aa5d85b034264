"""`check`: rules on a run, finished or running, in this process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from smdebug_lite.detectors.detector import Detector
from smdebug_lite.detectors.diagnosis.rules import Diagnosis
from smdebug_lite.detectors.engine import Engine, OnProgress
from smdebug_lite.detectors.findings import Finding, by_weight
from smdebug_lite.detectors.source import Source
from smdebug_lite.rules.actions import Dispatcher, as_actions
from smdebug_lite.rules.catalog import actions_of, as_specs, build, checked_ignore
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
    ignore: Any = None,
) -> list[Finding]:
    """Run rules on a run, and return a finding for each: issues first, the earliest leading.

    With no `rules`, a run that was watched gets the diagnosis instead, root cause first.
    `rules` is one or a list of: text as `--rule` takes it, a subclass of `Rule`, a `RuleSpec`, or a
    rule of `smdebug_lite.debugger`. With `follow`, it waits for the run to appear and returns once
    the job has ended or every rule has fired. `actions` run for each rule that finds issues.
    `on_finding` gets each finding as soon as there is one, and `on_progress` the saved steps done
    and their number. `profiler_dir` is the profiler's output, if that is not in the run.
    `ignore` is one or a list of NAME or NAME:where: such issues get the status `Ignored`.
    """
    specs = as_specs(rules)
    to_do = {d: actions_of(spec, d, actions) for spec in specs for d in build(spec)}
    accepted = checked_ignore(ignore, (detector.name for detector in to_do))
    source = Source(run, profiler_dir)
    if not follow:
        source.require_data()
    dispatcher = Dispatcher(source.path)

    def deliver(detector: Detector, finding: Finding) -> None:
        dispatcher.start(finding := finding.unless_accepted(accepted), to_do[detector])
        if on_finding:
            on_finding(finding)

    def is_for_diagnosis() -> bool:
        return rules is None and source.run.is_watched()

    def run_rules(detectors: list[Detector], until: Callable[[], bool] = bool) -> Engine:
        engine = Engine(source, detectors, deliver, on_progress)
        try:
            engine.follow(until=until) if follow else engine.advance()
        except KeyboardInterrupt:
            if not follow:
                raise
            raise Interrupted(conclude(engine)) from None
        return engine

    def conclude(engine: Engine) -> list[Finding]:
        findings = dispatcher.finish([found.unless_accepted(accepted) for found in engine.finish()])
        return findings if diagnosis in to_do else by_weight(findings)

    diagnosis = Diagnosis()
    diagnosis.ignore = accepted
    if not is_for_diagnosis():  # A run that has yet to appear may turn out to be.
        engine = run_rules(list(to_do), until=is_for_diagnosis)
    if is_for_diagnosis():
        to_do[diagnosis] = as_actions(actions)
        engine = run_rules([diagnosis])
    return conclude(engine)
