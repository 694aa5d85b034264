"""Rules: a run goes in, findings come out. docs/rules.md is the manual."""

from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.rules.actions import SMS, Email, StopTraining, Webhook
from smdebug_lite.rules.catalog import RuleSpec
from smdebug_lite.rules.checking import check
from smdebug_lite.rules.custom import load_rule
from smdebug_lite.rules.reports import CreateXgboostReport, ProfilerReport
from smdebug_lite.rules.rule import Rule
from smdebug_lite.rules.rule_invoker import invoke_rule

__all__ = [
    "SMS",
    "CreateXgboostReport",
    "Email",
    "Finding",
    "ProfilerReport",
    "Rule",
    "RuleSpec",
    "Status",
    "StopTraining",
    "Webhook",
    "check",
    "invoke_rule",
    "load_rule",
]
