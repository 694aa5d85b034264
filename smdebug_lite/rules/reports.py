"""The two rules that write a report, as objects for `invoke_rule`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.exceptions import RuleEvaluationConditionMet
from smdebug_lite.rules.catalog import RuleSpec, build
from smdebug_lite.rules.checking import check
from smdebug_lite.rules.rule import Rule

__all__ = ["CreateXgboostReport", "ProfilerReport"]


class _Report(Rule):
    """Judges the whole run at once. `findings` holds the answers afterwards."""

    _built_in: str

    def __init__(self, base_trial: Any, action_str: str | None = "", **parameters: Any) -> None:
        super().__init__(base_trial, action_str)
        self.findings: list[Finding] = []
        self._spec = RuleSpec(self._built_in, parameters)
        self._follow = False
        build(self._spec)  # A wrong parameter raises now.

    def invoke(self, step: int) -> None:
        """Write the page of the run as it is, whatever the step. Raises if a rule found issues."""
        follow, self._follow = self._follow, False
        self.findings = check(
            self.base_trial.path, self._spec, follow=follow, actions=self._actions
        )
        if (first := self.findings[0]).status is Status.ISSUES_FOUND:
            raise RuleEvaluationConditionMet(first.rule, step if first.step is None else first.step)

    def _steps(self, start: int, end: int | None) -> Iterable[int]:
        self._follow = end is None
        return [start]


class ProfilerReport(_Report):
    """Runs every profiler rule, and writes the page. It takes `<Rule>_<parameter>`."""

    _built_in = "ProfilerReport"


class CreateXgboostReport(_Report):
    """Writes the page, with a boosted model's metrics, features and hyperparameters."""

    _built_in = "CreateXgboostReport"
