"""From what the user asked for to the rules that the engine runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from smdebug_lite.core.values import closest, split_patterns
from smdebug_lite.detectors.builtin import (
    DEFAULT,
    PROFILER_REPORT,
    PROFILER_RULES,
    SETS,
    TENSOR_RULES,
    members_of,
)
from smdebug_lite.detectors.detector import Detector
from smdebug_lite.detectors.diagnosis.rules import VITALS_RULES
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError
from smdebug_lite.rules.actions import AnyAction, StopTraining, as_actions
from smdebug_lite.rules.custom import CustomProfilerRule, CustomRule
from smdebug_lite.rules.pages import CreateXgboostReport, ReportPage
from smdebug_lite.rules.rule import Rule

BUILT_IN: dict[str, type[Detector]] = {
    kind.__name__: kind
    for kind in (*TENSOR_RULES, CreateXgboostReport, *PROFILER_RULES, *VITALS_RULES)
}

_FROM_FILE = re.compile(r"(.+?\.py)(?::([^:]*)(?::(.*))?)?", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w-]*)\s*=(.*)", re.DOTALL)


@dataclass(frozen=True)
class RuleSpec:
    """A rule to run: a built-in one by name, a subclass of `Rule`, or a class in the file `source`.

    Its findings carry `name`, by default the rule's own. `actions` run when it finds issues.
    With `profiler`, a rule of one's own gets the profiler's trial.
    """

    rule: str | type[Rule]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    actions: Any = ()
    name: str | None = None
    source: str | os.PathLike[str] | None = None
    profiler: bool = False

    @classmethod
    def parse(cls, text: str) -> RuleSpec:
        """From `NAME[:key=value,...]` or `FILE.py:CLASS[:key=value,...]`."""
        name, _, listed = text.partition(":")
        source = None
        if _canonical(name) is None and (in_file := _FROM_FILE.fullmatch(text)):
            source, name, listed = in_file[1], in_file[2], in_file[3] or ""
            if not name:
                raise SMDebugValueError(f"Name the rule's class too, as in {source}:MyRule.")
        parameters: dict[str, str] = {}
        key = None
        for piece in split_patterns(listed):
            if assignment := _ASSIGNMENT.fullmatch(piece):
                key = assignment[1]
                parameters[key] = assignment[2].strip()
            elif key is None:
                raise SMDebugValueError(
                    f"Write a rule's parameters as {name}:key=value,key=value, not {text!r:.200}."
                )
            else:  # The value is a list.
                parameters[key] += f",{piece}"
        return cls(name.strip(), parameters, source=source)


def as_specs(rules: Any) -> list[RuleSpec]:
    """One rule or several, in any form, each with a name of its own. None gives the default set."""
    several = isinstance(rules, Iterable) and not isinstance(rules, str)
    specs: list[RuleSpec] = []
    taken: set[str] = set()
    for spec in map(_as_spec, rules if several else [DEFAULT if rules is None else rules]):
        own = spec.rule if isinstance(spec.rule, str) else spec.rule.__name__
        name = first = spec.name or (own if spec.source else _canonical(own) or own)
        for number in range(2, len(taken) + 2):
            name = f"{first}-{number}" if name in taken else name
        taken.add(name)
        specs.append(replace(spec, name=name, actions=as_actions(spec.actions)))
    return specs


def build(spec: RuleSpec) -> list[Detector]:
    """The rules that a spec stands for. Raises for a wrong name or parameter; runs no file."""
    if spec.source or not isinstance(spec.rule, str):
        source = os.fspath(spec.source) if spec.source else None
        kind = CustomProfilerRule if spec.profiler else CustomRule
        detector: Detector = kind(spec.rule, source, spec.parameters)
    elif (name := known_name(spec.rule)) in SETS:
        members = members_of(name, spec.parameters, spec.name)
        if name == PROFILER_REPORT:
            members.append(ReportPage(spec.parameters))
            members[-1].part_of = members[0].part_of
        return members
    else:
        detector = BUILT_IN[name](spec.parameters)
    detector.name = spec.name or detector.name
    return [detector]


def known_name(name: str) -> str:
    """The proper name of a built-in rule or set. Raises, with the closest, if there is none."""
    if (known := _canonical(name)) is None:
        hint = closest(name, [*BUILT_IN, *SETS])
        raise SMDebugValueError(
            f"There is no built-in rule {name!r:.80}.{hint} `smdebug-lite rules` lists them."
        )
    return known


def actions_of(spec: RuleSpec, detector: Detector, shared: Any = None) -> tuple[AnyAction, ...]:
    """What a rule's issue sets off: its own actions and those that all rules have; one stop."""
    actions = (*as_actions(spec.actions), *as_actions(shared))
    others = tuple(action for action in actions if not isinstance(action, StopTraining))
    stops = len(others) < len(actions) or getattr(detector, "stop_training_on_fire", False)
    return (StopTraining(), *others) if stops else others


def _as_spec(rule: Any) -> RuleSpec:
    if isinstance(rule, str):
        return RuleSpec.parse(rule)
    if isinstance(rule, type) and issubclass(rule, Rule):
        return RuleSpec(rule)
    if isinstance(rule, RuleSpec):
        return rule
    if hasattr(rule, "_to_spec"):  # The SDK's classes.
        return rule._to_spec()
    raise SMDebugTypeError(
        f"{rule!r:.80} is not a rule. Give a name such as 'VanishingGradient', a subclass of Rule "
        "(not an instance), a RuleSpec, or Rule.sagemaker(rule_configs.vanishing_gradient())."
    )


def _canonical(name: str) -> str | None:
    """A built-in rule's name, given in any letter case or as its function in `rule_configs`."""
    folded = name.strip().replace("_", "").lower()
    return next((known for known in (*BUILT_IN, *SETS) if known.lower() == folded), None)


def checked_ignore(ignore: Any, further_names: Iterable[str] = ()) -> list[str]:
    """One NAME or NAME:where, or several, by the rules' proper names."""
    known = {name.lower(): name for name in (*BUILT_IN, *further_names)}
    several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    chosen = []
    for entry in ignore if several else [] if ignore is None else [ignore]:
        if not isinstance(entry, str):
            raise SMDebugTypeError(
                f"ignore takes names such as 'DeadUnits:fc1', not {entry!r:.80}."
            )
        given, _, where = (part.strip() for part in entry.partition(":"))
        if (name := known.get(given.replace("_", "").lower(), known.get(given.lower()))) is None:
            raise SMDebugValueError(
                f"Cannot ignore {given!r:.80}: no finding has that name."
                f"{closest(given, known.values())} `smdebug-lite rules` lists them."
            )
        chosen.append(f"{name}:{where}" if where else name)
    return chosen
