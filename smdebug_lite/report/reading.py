"""A run as the page sees it: read once, for the findings and the figures alike."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from smdebug_lite.core.vitals import STEPS
from smdebug_lite.detectors.builtin import DEFAULT, PROFILER_REPORT, PROFILER_RULES, members_of
from smdebug_lite.detectors.diagnosis.rules import Diagnosis
from smdebug_lite.detectors.engine import Engine, OnProgress
from smdebug_lite.detectors.findings import Finding, Status, by_weight
from smdebug_lite.detectors.source import Source
from smdebug_lite.report.saved import SavedTensors
from smdebug_lite.report.steps import Axis, Steps
from smdebug_lite.report.timeline import Timeline, naturally
from smdebug_lite.storage.trace_files import warn_of_damage
from smdebug_lite.trials.vitals import Vitals


class Reading:
    """`findings` are what `check` says, and `profiler_findings` those of AWS's profiler rules.

    With `parameters`, which are a ProfilerReport's, the latter count in the verdict too.
    """

    def __init__(
        self,
        source: Source,
        parameters: Mapping[str, Any] | None = None,
        job_is_gone: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.source, self.trial = source, source.trial
        self.timeline, self.saved = Timeline(), SavedTensors()
        self.watched = source.run.is_watched()
        default = [Diagnosis()] if self.watched else members_of(DEFAULT, {})
        profiler = members_of(PROFILER_REPORT, parameters or {})
        if parameters is not None:
            default = [rule for rule in default if not isinstance(rule, PROFILER_RULES)]
        engine = Engine(
            source, [*default, *profiler, self.timeline, self.saved], on_progress=on_progress
        )
        engine.advance(job_is_gone)
        engine.finish()
        self.damaged = engine.damaged_profiles
        self.timeline.operators.read_traces(source.profiler_dir, self.on_damage)
        self.profiler_findings = by_weight(d.finding for d in profiler if d.finding)
        asked = self.profiler_findings if parameters is not None else []
        self.findings: list[Finding] = [finding for rule in default for finding in rule.findings()]
        if self.watched:
            self.findings += [finding for finding in asked if finding.status is Status.ISSUES_FOUND]
        else:
            self.findings = by_weight(self.findings + asked)
        self._tables: dict[tuple[str, str], Vitals] = {}

    def on_damage(self, path: Path, why: str) -> None:
        """Count a file of the profiler's that is left out."""
        self.damaged.add(path)
        warn_of_damage(path, why)

    def place(self, finding: Finding) -> int | None:
        """A finding's step on the axis."""
        # AWS's rules come in a set, and count global steps. The diagnosis counts training steps.
        if finding.step is None or finding.part_of is None:
            return finding.step
        return int(self.axis.of_global(np.array([finding.step]))[0])

    def vitals(self, table: str, worker: str | None = None) -> Vitals:
        """A worker's table; the first worker's if there is no such worker."""
        known = sorted(self.source.run.vitals.workers(), key=naturally)
        key = table, worker if worker and worker in known else next(iter(known), "")
        if key not in self._tables:
            self._tables[key] = self.source.run.vitals.table(table, key[1] or None)
        return self._tables[key]

    @cached_property
    def workers(self) -> dict[str, Steps]:
        """The steps of each worker that made any: from its vitals, or else from its timeline."""
        if self.watched:
            names = sorted(self.source.run.vitals.workers(), key=naturally)
            found = {name: Steps.of_vitals(self.vitals(STEPS, name)) for name in names}
        else:
            found = {name: Steps.of_timeline(p) for name, p in self.timeline.stepping().items()}
        return {name: steps for name, steps in found.items() if len(steps)}

    def steps_of(self, worker: str | None = None) -> Steps | None:
        """A worker's steps, or else the first worker's."""
        return self.workers.get(worker or "") or next(iter(self.workers.values()), None)

    def whose(self) -> str:
        """With several workers, a sentence that names the one that is drawn, led by a space."""
        first, *others = self.workers or [""]
        return f" Unless a chart names its workers, it shows {first}." if others else ""

    @cached_property
    def sampled_s(self) -> tuple[float, float] | None:
        """The times of the first and the last sample of the system."""
        timeline = self.timeline
        times = [
            timeline.readings(node, metric)[0]
            for node in timeline.nodes()
            for metric in timeline.metrics(node)[:1]
        ]
        return (min(t[0] for t in times), max(t[-1] for t in times)) if times else None

    @cached_property
    def axis(self) -> Axis:
        """The axis that all charts share."""
        longest = max(self.workers.values(), key=len, default=None)
        axis = Axis(longest, self.watched, self.sampled_s[0] if self.sampled_s else 0)
        if longest is None and self.sampled_s and not self.source.run.tensor_names():
            axis.name = "second"
        return axis
