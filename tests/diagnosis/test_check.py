import json

import numpy as np

from smdebug_lite.cli import main
from smdebug_lite.detectors.builtin import PROFILER_RULES, TENSOR_RULES
from smdebug_lite.detectors.diagnosis.rules import RULE_NAMES
from smdebug_lite.rules import check
from tests.diagnosis.runs import falling

DIVERGING = np.r_[falling(100), np.full(40, 50.0)]


def test_a_bare_check_gives_the_diagnosis_alone(run, capsys):
    run.train(falling(100)).worker.close()
    assert main(["check", str(run.path), "--json"]) == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["rule"], finding["status"]) == ("Diagnosis", "NoIssuesFound")


def test_consequences_are_printed_under_their_cause(run, capsys):
    run.train(DIVERGING, stale_gradients=1).worker.close()
    assert main(["check", str(run.path)]) == 1
    text = capsys.readouterr().out
    assert text.startswith("GradientsNotCleared: IssuesFound at step 0 in optimizer")
    assert "  Led to Divergence at step 100" in text


def test_each_rule_can_be_named(run):
    run.train(DIVERGING).worker.close()
    assert not {kind.__name__ for kind in (*TENSOR_RULES, *PROFILER_RULES)} & set(RULE_NAMES)
    statuses = {finding.rule: finding.status for finding in check(run.path, RULE_NAMES)}
    assert statuses.pop("Divergence") == "IssuesFound"
    assert statuses["DeadUnits"] == statuses["Overfitting"] == "NotEnoughData"
    assert set(statuses.values()) == {"NotEnoughData", "NoIssuesFound"}


def test_following_tells_a_finding_once_and_before_the_end(run):
    told, acted = [], []

    def on_finding(finding):
        told.append(finding.rule)
        run.train(np.full(40, 60.0)).worker.close()

    run.train(DIVERGING)
    (last,) = check(run.path, follow=True, on_finding=on_finding, actions=[acted.append])
    assert told == ["Divergence"] and len(acted) == 1
    assert last.evidence["peak_loss"] == 60 and last.actions[0]["ok"]
