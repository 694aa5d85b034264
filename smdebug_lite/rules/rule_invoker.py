"""`invoke_rule`: one rule, step by step, as in smdebug."""

from __future__ import annotations

from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import (
    NoMoreProfilerData,
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from smdebug_lite.rules.rule import Rule

UNAVAILABLE = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


def invoke_rule(
    rule_obj: Rule, start_step: int = 0, end_step: int | None = None, raise_eval_cond: bool = False
) -> None:
    """Invoke a rule at each global step from `start_step` up to, and not including, `end_step`.

    It waits for a running job, and passes over steps and tensors that were not saved. A met
    condition is logged or, with `raise_eval_cond`, raised. Going past the end of a finished run
    raises NoMoreData, as it does in smdebug. A rule that writes a report judges the whole run at
    once, and without `end_step` follows the job to its end.
    """
    for step in rule_obj._steps(start_step or 0, end_step):
        try:
            rule_obj.invoke(step)
        except UNAVAILABLE as error:
            logger.debug("%s passes over step %s: %s", rule_obj.rule_name, step, error)
        except RuleEvaluationConditionMet as met:
            if raise_eval_cond:
                raise
            logger.info("%s", met)
            if met.end_of_rule:
                return
        except NoMoreProfilerData:
            return
