"""`check`: rules on a run, finished or running, in this process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from smdebug_lite.rules.actions import Dispatcher
from smdebug_lite.rules.catalog import actions_of, as_specs, build
from smdebug_lite.rules.detector import Detector
from smdebug_lite.rules.engine import POLL_SECONDS, Engine, OnProgress
from smdebug_lite.rules.findings import Finding, by_weight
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

    `rules` is one or a list of: text as `--rule` takes it, a subclass of `Rule`, a `RuleSpec`, or a
    rule of `smdebug_lite.debugger`. With `follow`, it waits for the run to appear and returns once
    the job has ended or every rule has fired. `actions` run for each rule that finds issues.
    `on_finding` gets each finding as soon as there is one, and `on_progress` the saved steps done
    and their number. `profiler_dir` is the profiler's output, if that is not in the run.
    """
    specs = as_specs(rules)
    to_do = {d: actions_of(spec, d, actions) for spec in specs for d in build(spec)}
    source = Source(run.path if isinstance(run, Trial) else run, profiler_dir)
    if not follow:
        source.require_data()
    dispatcher = Dispatcher(source.path)

    def deliver(detector: Detector, finding: Finding) -> None:
        dispatcher.start(finding, to_do[detector])
        if on_finding:
            on_finding(finding)

    engine = Engine(source, list(to_do), deliver, on_progress)
    try:
        engine.advance()
        while follow and not engine.done:
            time.sleep(POLL_SECONDS)
            engine.advance()
    except KeyboardInterrupt:
        if not follow:
            raise
        raise Interrupted(by_weight(dispatcher.finish(engine.finish()))) from None
    return by_weight(dispatcher.finish(engine.finish()))
