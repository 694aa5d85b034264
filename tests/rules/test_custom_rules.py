import sys
import textwrap

import pytest

from smdebug_lite.debugger import ProfilerRule
from smdebug_lite.detectors.engine import Engine
from smdebug_lite.detectors.source import Source
from smdebug_lite.exceptions import NoMoreData, RuleEvaluationConditionMet, SMDebugValueError
from smdebug_lite.rules import Rule, RuleSpec, check, invoke_rule, load_rule
from smdebug_lite.rules.catalog import build
from smdebug_lite.trials import create_trial
from tests.rules.jobs import lacked, one
from tests.trials.runs import Worker


@pytest.fixture
def trial(run):
    """`weight` holds the step's number, at steps 0, 2, 4 and 8. Step 6 has another tensor."""
    worker = Worker(run)
    for step in (0, 2, 4, 6, 8):
        worker.step(step, {"other": 1} if step == 6 else None)
    worker.close()
    return create_trial(run)


class Above(Rule):
    def __init__(self, base_trial, limit=3):
        super().__init__(base_trial)
        self.limit, self.seen = float(limit), []

    def invoke_at_step(self, step):
        value = self.base_trial.tensor("weight").value(step)[0]
        self.seen.append(step)
        return value > self.limit


class Ahead(Rule):
    def set_required_tensors(self, step):
        self.req_tensors.add("^wei", [step, step + 2], should_match_regex=True)

    def invoke_at_step(self, step):
        (tensor,) = self.req_tensors.get()
        total = sum(tensor.value(s)[0] for s in self.req_tensors.get_tensor_steps(tensor.name))
        return total > 5 and {"message": "Too much.", "where": tensor.name, "total": total}


def test_invoke_rule_passes_over_what_was_not_saved_and_over_met_conditions(trial):
    invoke_rule(rule := Above(trial), start_step=1, end_step=9)
    assert rule.seen == [2, 4, 8]
    with pytest.raises(NoMoreData):
        invoke_rule(rule)


def test_invoke_rule_raises_on_request(trial):
    with pytest.raises(RuleEvaluationConditionMet) as met:
        invoke_rule(Above(trial), raise_eval_cond=True)
    assert (met.value.rule_name, met.value.step) == ("Above", 4)


def test_a_class_runs_in_check_with_its_parameters(trial):
    assert one(trial, Above).step == 4
    assert one(trial, RuleSpec(Above, {"limit": "7"})).step == 8
    assert "4 steps" in one(trial, RuleSpec(Above, {"limit": 9})).message
    wrong = one(trial, RuleSpec(Above, {"limt": 9}))
    assert wrong.status == "Error" and "Closest: 'limit'" in wrong.message


def test_a_rule_that_needs_a_later_step_waits_without_blocking(run):
    worker, engine = Worker(run), Engine(Source(run), build(RuleSpec(Ahead)))
    for step in (0, 2, 4):
        assert not engine.done
        worker.step(step)
        engine.advance()
    (finding,) = engine.finish()
    assert (finding.step, finding.where, finding.evidence) == (2, "weight", {"total": 6})


def test_a_rule_whose_tensor_is_never_there_lacks_data(run):
    Worker(run).step(0, {"weihgt": 1})
    assert "Closest: 'weihgt'" in lacked(run, Above, "include_regex").message


@pytest.mark.parametrize("crash", [lambda: 1 / 0, sys.exit])
def test_a_crash_is_an_error_and_the_others_go_on(trial, crash):
    class Crashes(Rule):
        def invoke_at_step(self, step):
            return step and crash()

    found, failed = check(trial, [Crashes, Above])
    assert (found.status, found.step, failed.status, failed.step) == ("IssuesFound", 4, "Error", 2)
    assert __file__ in failed.message and "invoke_at_step" in failed.evidence["traceback"]


def test_a_rule_from_a_file_gets_text_parameters_and_other_trials(trial, tmp_path):
    (tmp_path / "neighbour_of_rule.py").write_text("WORD = 'differs'")
    file = tmp_path / "my rule.py"
    source = """
        from neighbour_of_rule import WORD
        from smdebug_lite.rules.rule import Rule

        class Mine(Rule):
            def __init__(self, base_trial, action_str, other_trials, at):
                super().__init__(base_trial, action_str, other_trials)
                self.at = at

            def invoke_at_step(self, step):
                return str(step) == self.at and f"{self.other_trials[0].name} {WORD}"
        """
    file.write_text(textwrap.dedent(source))
    finding = one(trial, f"{file}:Mine:at=6,other_trials={trial.path}")
    assert (finding.rule, finding.step, finding.message) == ("Mine", 6, "run differs")
    with pytest.raises(SMDebugValueError, match="Closest: 'Mine'"):
        load_rule(file, "Mime")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def (", "SyntaxError"),
        ("from smdebug.rules import Rule", "from smdebug_lite"),
        (
            "from smdebug_lite.rules import Rule\nclass Mine(Rule): pass",
            "must define invoke_at_step",
        ),
        (
            "from smdebug_lite.rules import Rule\nclass Mine(Rule):\n def __init__(s, t): pass",
            "super()",
        ),
    ],
)
def test_a_broken_rule_file_says_what_is_wrong(trial, tmp_path, source, said):
    (file := tmp_path / "mine.py").write_text(source)
    finding = one(trial, f"{file}:Mine")
    assert finding.status == "Error" and said in finding.message


def test_a_custom_profiler_rule_gets_the_profilers_trial(smdebug_run, tmp_path):
    source = """
        from smdebug_lite.exceptions import RuleEvaluationConditionMet
        from smdebug_lite.rules import Rule

        class Mine(Rule):
            def invoke(self, step):
                if step == 3 and self.base_trial.get_framework_metrics(0, 1e18):
                    raise RuleEvaluationConditionMet(self.rule_name, step)
        """
    (file := tmp_path / "mine.py").write_text(textwrap.dedent(source))
    rule = ProfilerRule.custom("Slow", source=str(file), rule_to_invoke="Mine")
    finding = one(smdebug_run("pytorch_profiler"), rule)
    assert (finding.rule, finding.status, finding.step) == ("Slow", "IssuesFound", 3)
