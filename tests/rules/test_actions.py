import json
import socket
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.exceptions import RuleEvaluationConditionMet, SMDebugValueError
from smdebug_lite.rules import SMS, Email, Rule, RuleSpec, StopTraining, Webhook, actions, check
from smdebug_lite.trials import create_trial
from tests.rules.jobs import one, record
from tests.rules.servers import TOPIC, serving

RULE = "ExplodingTensor"


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def spoilt(run):
    return record(run, [{"gradient/w": [1.0, 2.0]}, {"gradient/w": [np.nan, 7.654321]}])


def test_a_function_gets_issues_and_nothing_else(spoilt):
    own, shared = [], []
    rules = [RuleSpec(RULE, actions=own.append), "VanishingGradient", "DeadRelu"]
    findings = check(spoilt, rules, actions=shared.append)
    assert [(f.rule, f.step) for f in own] == [(f.rule, f.step) for f in shared] == [(RULE, 1)]
    assert [len(finding.actions) for finding in findings] == [2, 0, 0]


def test_a_webhook_gets_the_finding_and_no_value(spoilt, server):
    finding = one(spoilt, RULE, actions=Webhook(server.url, headers={"X-Key": "k"}))
    ((headers, body),) = server.posts
    content = json.loads(body)
    assert (content["rule"], content["step"], content["run"]) == (RULE, 1, str(spoilt))
    assert (headers["X-Key"], headers["Content-Type"]) == ("k", "application/json")
    assert finding.message in content["text"] and "7.65" not in body and finding.actions[0]["ok"]


def test_failing_actions_are_reported_and_stop_nothing(spoilt, server, warned, monkeypatch):
    monkeypatch.setattr(actions, "PATIENCE_SECONDS", 1.5)
    release = threading.Event()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        listed = [
            lambda finding: release.wait(),
            lambda finding: 1 / 0,
            Webhook(f"http://127.0.0.1:{closed.getsockname()[1]}/secret"),
            Webhook(f"{server.url}/500"),
            Webhook(f"{server.url}/302"),
            Webhook(server.url),
        ]
        finding, other = check(spoilt, [RuleSpec(RULE, actions=listed), "VanishingGradient"])
    release.set()
    assert [outcome["ok"] for outcome in finding.actions] == [False] * 5 + [True]
    said = ["not returned", "ZeroDivisionError", "Cannot reach", "500", "302"]
    assert all(word in o["detail"] for word, o in zip(said, finding.actions[:5], strict=True))
    assert len(warned) == 5 and "secret" not in str(warned) + str(finding.actions)
    assert (finding.status, other.status) == ("IssuesFound", "NoIssuesFound")


def test_sms(spoilt, server):
    assert one(spoilt, RULE, actions=SMS("+15555550100")).actions[0]["ok"]
    (call,) = server.sns
    assert (call["Action"], call["PhoneNumber"]) == ("Publish", "+15555550100")
    assert f"{RULE}: IssuesFound at step 1 in gradient/w" in call["Message"]


def test_an_email_counts_as_sent_only_once_the_address_has_confirmed(spoilt, server):
    address = "first.last@example.com"
    (outcome,) = one(spoilt, RULE, actions=Email(address)).actions
    assert not outcome["ok"] and "not confirmed" in outcome["detail"]
    server.subscribers[address] = f"{TOPIC}:1"
    finding = one(spoilt, RULE, actions=Email(address))
    (subscription,) = (call for call in server.sns if call["Action"] == "Subscribe")
    mail = server.sns[-1]
    assert finding.actions[0]["ok"] and (subscription["Protocol"], mail["TopicArn"]) == (
        "email",
        TOPIC,
    )
    assert finding.advice in mail["Message"] and mail["Subject"] == finding.headline()
    policy = json.loads(subscription["Attributes.entry.1.value"])
    recipient = mail["MessageAttributes.entry.1.Value.StringValue"]
    assert policy == {mail["MessageAttributes.entry.1.Name"]: [recipient]}


def test_invoke_runs_the_actions_of_action_str_once(spoilt, server):
    class Always(Rule):
        def invoke_at_step(self, step):
            return True

    rule = Always(create_trial(spoilt), actions.ActionList(SMS("+1555")).serialize())
    for step in (0, 1):
        with pytest.raises(RuleEvaluationConditionMet):
            rule.invoke(step)
    assert [call["PhoneNumber"] for call in server.sns] == ["+1555"]


def test_a_finished_run_gets_no_stop_request(spoilt):
    (outcome,) = one(spoilt, RULE, actions=[StopTraining(), StopTraining()]).actions
    assert "ended already" in outcome["detail"] and not list(spoilt.glob("stop*"))


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [(Email, "a@b"), (SMS, "555"), (Webhook, "file:///a"), (StopTraining, "a b"), (SMS, 1555)],
)
def test_a_wrong_address_is_refused(kind, wrong):
    with pytest.raises(ValueError, match="must be"):
        kind(wrong)


@given(st.text(max_size=20) | st.sampled_from(['[{"name": "sms"}]', '{"name": 3}', "[[]]"]))
def test_any_action_text_is_parsed_or_refused(text):
    try:
        assert actions.parse_actions(text) == ()
    except SMDebugValueError as error:
        assert "stoptraining" in str(error)
