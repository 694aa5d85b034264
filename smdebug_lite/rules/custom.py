"""A user's `Rule` in the engine, and loading one from a file that the user names."""

from __future__ import annotations

import dataclasses
import importlib.util
import inspect
import os
import sys
from collections import deque
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from smdebug_lite.core.values import closest, to_list
from smdebug_lite.detectors.builtin.system import TO_PROFILE
from smdebug_lite.detectors.detector import Detector, counted
from smdebug_lite.detectors.findings import Finding
from smdebug_lite.detectors.profiles import step_mode, step_of
from smdebug_lite.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    NoMoreProfilerData,
    RuleEvaluationConditionMet,
    SMDebugFileNotFoundError,
    SMDebugTypeError,
    SMDebugValueError,
    StepNotYetAvailable,
)
from smdebug_lite.rules.rule import Rule
from smdebug_lite.rules.rule_invoker import UNAVAILABLE
from smdebug_lite.storage.trace_reader import TraceEvent
from smdebug_lite.trials import create_trial

_LACKING = (*UNAVAILABLE, NoMoreData, NoMoreProfilerData, InsufficientInformationForRuleInvocation)


def load_rule(path: str | os.PathLike[str], name: str) -> type[Rule]:
    """The subclass of `Rule` called `name` in a Python file. The file is run, as by `import`."""
    path = rule_file(path)
    module_name = f"smdebug_lite_rule_{os.path.splitext(os.path.basename(path))[0]}"
    loader = SourceFileLoader(module_name, path)
    spec = importlib.util.spec_from_loader(module_name, loader)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, os.path.dirname(path))  # So that it can import its neighbours.
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "smdebug":
            raise
        raise SMDebugValueError(
            f"{path} imports smdebug. Import the same names from smdebug_lite."
        ) from None
    finally:
        sys.path.remove(os.path.dirname(path))
    rules = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Rule) and value is not Rule
    }
    if name not in rules:
        hint = closest(name, rules) or (f" It has {', '.join(rules)}." if rules else "")
        raise SMDebugValueError(
            f"{path} has no subclass of smdebug_lite.rules.Rule called {name!r:.80}.{hint}"
        )
    return rules[name]


def rule_file(path: str | os.PathLike[str]) -> str:
    """The absolute path of a rule's file, which must exist."""
    if not os.path.isfile(full := os.path.abspath(os.path.expanduser(path))):
        raise SMDebugFileNotFoundError(
            f"There is no rule file {os.fspath(path)}. Name a Python file on this machine."
        )
    return full


class CustomRule(Detector):
    """Makes the user's rule once the run has a step, and invokes it at each saved step."""

    to_save = "Save what it reads, with include_collections or include_regex."

    def __init__(
        self, rule: type[Rule] | str, source: str | None, given: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.name = rule if isinstance(rule, str) else rule.__name__
        self._class, self._file = rule, source and rule_file(source)
        self._given = dict(given)
        self._rule: Rule | None = None
        self._waiting: deque[int] = deque()
        self._evaluated = 0
        self._lacking: str | None = None

    def begin(self) -> None:
        self.source.reader.sharing = True
        if isinstance(self._class, str):
            self._class = load_rule(self._file or "", self._class)

    def end_step(self, step: int) -> None:
        self._waiting.append(step)
        self.caught_up()

    def caught_up(self) -> None:
        while self._waiting and self.finding is None:
            try:
                self._evaluate(self._waiting[0])
                self._evaluated += 1
            except StepNotYetAvailable:
                return  # It needs a later step, which must not hold up the other rules.
            except _LACKING as error:
                self._lacking = self._lacking or str(error)
            self._waiting.popleft()

    def conclude(self) -> Finding:
        if not self._evaluated:
            return self.lacks(self._lacking or "The run has no step for it.", self.to_save)
        return self.passes(f"Its condition is not met at {counted(self._evaluated, 'step')}.")

    def _evaluate(self, step: int) -> None:
        self._rule = self._rule or self._make()
        try:
            if type(self._rule).invoke is not Rule.invoke:
                self._rule.invoke(step)
            elif finding := self._rule._evaluate(step, timeout=0):
                self.finding = dataclasses.replace(finding, rule=self.name)
        except RuleEvaluationConditionMet as met:
            self.fire(met.step, None, None, str(met))

    def _trial(self) -> Any:
        return self.source.trial

    def _make(self) -> Rule:
        assert isinstance(self._class, type)
        arguments = dict(self._given)
        if paths := arguments.pop("other_trials", None):
            listed = [paths] if isinstance(paths, os.PathLike) else to_list("other_trials", paths)
            arguments["other_trials"] = [create_trial(path) for path in listed]
        signature = inspect.signature(self._class)
        action = signature.parameters.get("action_str")
        if action and action.default is action.empty:
            arguments.setdefault("action_str", "")
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            unknown = next((key for key in arguments if key not in signature.parameters), "")
            hint = closest(unknown, list(signature.parameters)[1:]) if unknown else ""
            raise SMDebugTypeError(
                f"{self._class.__name__}{signature} does not fit its parameters: {error}.{hint}"
            ) from None
        rule = self._class(self._trial(), **arguments)
        if not hasattr(rule, "req_tensors"):
            raise SMDebugTypeError(
                f"{self._class.__name__}.__init__ must call super().__init__(base_trial)."
            )
        return rule


class CustomProfilerRule(CustomRule):
    """Gives the user's rule the profiler's trial, and invokes it at each step of the timeline."""

    to_save = TO_PROFILE
    reads_spans = True
    _latest = -1

    def end_step(self, step: int) -> None:
        pass

    def span(self, event: TraceEvent) -> None:
        if step_mode(event) and (step := step_of(event)) is not None and step > self._latest:
            self._latest = step
            self._waiting.append(step)

    def _trial(self) -> Any:
        return create_trial(self.source.profiler_path, profiler=True)
