"""smdebug's base class for a rule of one's own."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from typing import Any

from smdebug_lite.core.log import logger
from smdebug_lite.detectors.findings import Finding, Status, plain
from smdebug_lite.exceptions import (
    RuleEvaluationConditionMet,
    SMDebugNotImplementedError,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from smdebug_lite.rules.actions import Dispatcher, parse_actions
from smdebug_lite.trials import Tensor, Trial, no_refresh


class RequiredTensors:
    """The tensors that a rule needs for one step, with the global steps at which it needs them."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None = None) -> None:
        self._base_trial = base_trial
        self._steps: dict[Trial, dict[str, set[int]]] = {}

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        """Require a tensor or, with `should_match_regex`, all in whose name `name` is found."""
        trial, steps = trial or self._base_trial, list(steps)
        found = trial.tensor_names(regex=name) if should_match_regex else [name]
        for each in found:
            self._steps.setdefault(trial, {}).setdefault(each, set()).update(steps)

    def get_names(self, trial: Trial | None = None) -> list[str]:
        """The names that were added."""
        return list(self._steps.get(trial or self._base_trial, ()))

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        """The tensors that were added."""
        return [(trial or self._base_trial).tensor(name) for name in self.get_names(trial)]

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        """The steps at which a tensor is required."""
        return sorted(self._steps.get(trial or self._base_trial, {}).get(name, ()))

    def clear(self) -> None:
        """Forget all that was added."""
        self._steps.clear()

    def fetch(self, timeout: float | None = None) -> None:
        """Wait for the required steps, and raise if one of them lacks its tensor."""
        for trial, tensors in self._steps.items():
            trial.wait_for_steps(sorted(set().union(*tensors.values())), timeout=timeout)
            for name, steps in tensors.items():
                if not trial.has_tensor(name):
                    raise TensorUnavailable(name, f" in {trial.path}.")
                for step in sorted(steps):
                    if trial.tensor(name).prev_steps(step, 1) != [step]:
                        raise TensorUnavailableForStep(name, step)


class Rule:
    """Subclass it, and define `invoke_at_step`.

    `action_str` lists actions as `rule_configs.ActionList.serialize()` does.
    """

    def __init__(
        self,
        base_trial: Trial,
        action_str: str | None = "",
        other_trials: Iterable[Trial] | None = None,
    ) -> None:
        self.base_trial = base_trial
        self.other_trials = None if other_trials is None else list(other_trials)
        self.trials = [base_trial, *(self.other_trials or ())]
        self.rule_name = type(self).__name__
        self.logger = logger
        self.req_tensors = RequiredTensors(base_trial)
        self.report: dict[str, Any] = {
            "RuleTriggered": 0,
            "Violations": 0,
            "Details": {},
            "Datapoints": 0,
            "RuleParameters": "",
        }
        self._actions = parse_actions(action_str)

    def set_required_tensors(self, step: int) -> None:
        """Optionally, say with `self.req_tensors.add` what this global step needs."""

    def invoke_at_step(self, step: int) -> Any:
        """Return something true if the condition is met at this global step.

        Text becomes the finding's message. A dict may hold its `message`, `where`, `advice` and
        `worker`, and the rest of it becomes the evidence.
        """
        raise SMDebugNotImplementedError(
            f"{type(self).__name__} must define invoke_at_step(self, step)."
        )

    def invoke(self, step: int) -> None:
        """Wait for a step and evaluate it. If the condition is met, run the actions and raise."""
        if finding := self._evaluate(step, timeout=None):
            # The condition may hold at every step from here on, and one message is enough.
            actions, self._actions = self._actions, ()
            dispatcher = Dispatcher(self.base_trial.path)
            dispatcher.start(finding, actions)
            dispatcher.finish([finding])
            raise RuleEvaluationConditionMet(self.rule_name, step)

    def _steps(self, start: int, end: int | None) -> Iterable[int]:
        """The steps at which `invoke_rule` invokes it."""
        return count(start) if end is None else range(start, end)

    def _evaluate(self, step: int, timeout: float | None) -> Finding | None:
        if isinstance(self.base_trial, Trial):
            self.base_trial.wait_for_steps([step], timeout=timeout)
        self.req_tensors.clear()
        self.set_required_tensors(step)
        self.req_tensors.fetch(timeout)
        with no_refresh([trial for trial in self.trials if isinstance(trial, Trial)]):
            result = self.invoke_at_step(step)
        if not result:
            return None
        told = {"message": result} if isinstance(result, str) else {}
        told = plain(result) if isinstance(result, dict) else told
        message = str(told.pop("message", "The rule's condition is met."))
        advice, worker, where = (told.pop(key, None) for key in ("advice", "worker", "where"))
        status = Status.ISSUES_FOUND
        return Finding(self.rule_name, status, message, advice or "", step, worker, where, told)
