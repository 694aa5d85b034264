import json
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import SaveConfig
from smdebug_lite.detectors.engine import Engine
from smdebug_lite.detectors.findings import exit_status
from smdebug_lite.detectors.source import Source
from smdebug_lite.exceptions import SMDebugError, SMDebugValueError
from smdebug_lite.pytorch import Hook, get_hook
from smdebug_lite.rules import Finding, Rule, RuleSpec, Status, check
from smdebug_lite.rules.catalog import BUILT_IN, as_specs, build
from smdebug_lite.storage.step_file import TensorReader
from tests.rules.jobs import data, fired, one, record, train
from tests.trials.runs import Worker, flip

MANY = [
    "Default",
    "PoorWeightInitialization",
    "Overtraining",
    "ClassImbalance",
    "Confusion",
    "AllZero:collection_names=all",
    "UnchangedTensor:collection_names=all",
    "TensorVariance:collection_names=all,max_threshold=1e9",
]


class ReadsAndSpoils(Rule):
    def invoke_at_step(self, step):
        for name in self.base_trial.tensor_names(step=step, collection="weights"):
            self.base_trial.tensor(name).value(step).fill(np.nan)


@pytest.mark.parametrize("own", [[], [ReadsAndSpoils, ReadsAndSpoils]])
def test_a_tensor_is_read_once_per_step(healthy, monkeypatch, own):
    expected, reads, fetch = check(healthy, MANY), Counter(), TensorReader._fetch

    def counting(self, key, start, length):
        reads[key, start] += 1
        return fetch(self, key, start, length)

    monkeypatch.setattr(TensorReader, "_fetch", counting)
    findings = check(healthy, [*own, *MANY])
    assert len(reads) > 1000 and set(reads.values()) == {1}
    assert [f for f in findings if not f.rule.startswith("Reads")] == expected


def test_memory_stays_within_a_few_steps(run):
    rng, step_bytes = np.random.default_rng(0), 4 << 20
    names = ("a.weight", "b.weight", "gradient/a", "relu_output")
    steps = (
        {name: rng.standard_normal((512, 512), np.float32) for name in names} for _ in range(20)
    )
    record(run, steps, save_all=True)
    tracemalloc.start()
    try:
        findings = check(run, MANY)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert exit_status(findings) != 1 and step_bytes < peak < 2.5 * step_bytes


def test_rules_that_follow_a_job_step_by_step_find_what_they_find_afterwards(run):
    engine = Engine(Source(run), [d for spec in as_specs(MANY) for d in build(spec)])

    def batch(k):
        get_hook().flush()
        engine.advance()
        return data(k)

    def kill(model, optimizer):
        model.second.bias.fill_(-100)

    train(run, 40, kill, at=9, batch=batch, validate=(3, [data(99), data(98)]))
    engine.advance()
    live, afterwards = engine.finish(), check(run, MANY)
    assert sorted(map(repr, live)) == sorted(map(repr, afterwards))
    assert sum(finding.status == "IssuesFound" for finding in live) >= 7


def test_scalars_are_judged_without_waiting_for_a_saved_step(run):
    heard = threading.Event()
    options = {"follow": True, "on_finding": lambda finding: heard.set()}
    follower = threading.Thread(target=check, args=(run, "LossNotDecreasing"), kwargs=options)
    follower.start()
    with Hook(run, save_config=SaveConfig(save_interval=1000)) as hook:
        for _ in range(15):
            hook.mark_step()
            hook.save_scalar("loss", 1.0)
        assert heard.wait(30)
    follower.join()
    fired(run, "LossNotDecreasing", 10, "scalar/loss")


def test_the_worker_with_the_fault_is_named(run):
    workers = [Worker(run, rank, of=2) for rank in range(2)]
    for step in range(3):
        for rank, worker in enumerate(workers):
            worker.step(step, {"weight": [1.0, np.inf if (step, rank) == (2, 1) else step]})
    finding = one(run, "ExplodingTensor")
    assert (finding.step, finding.worker) == (2, "worker_1") and "worker_1" in str(finding)


def test_a_damaged_value_is_no_pass_and_hides_no_later_fault(run):
    record(run, [{"gradient/w": np.full(100, value)} for value in (1.0, 2.0, np.inf)])
    flip(next(run.glob("events/*1/*")), 400)
    fired(run, "ExplodingTensor", 2, "gradient/w")
    finding = one(run, "VanishingGradient")
    assert finding.status == "Error" and "1 value could not be read" in finding.message


def test_a_running_job_is_said_to_be_running(run):
    Worker(run).step(0)
    assert "not ended" in one(run, "ExplodingTensor").message


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("VanishingGradients", "Closest: 'VanishingGradient'"),
        ("relu", "'DeadRelu'"),
        ("DeadRelu:treshold_layer=3", "Closest: 'threshold_layer'"),
        ("DeadRelu:threshold_layer=300", "threshold_layer must be a number from 0 to 100"),
        ("DeadRelu:tensor_regex=(", "not a regular expression"),
        ("DeadRelu:50", "DeadRelu:key=value"),
        ("ProfilerReport:BatchSise_window=3", "'BatchSize_window'"),
        ("AllZero", "AllZero:collection_names=weights"),
        ("TensorVariance:collection_names=weights", "max_threshold"),
        ("SimilarAcrossRuns", "other_trials="),
        ("LossNotDecreasing:mode=TRAINING", "Unknown mode"),
        ("NLPSequenceRatio:token_values=1,2,3,token_thresholds_percent=1,2", "for each"),
        ("mine.py", "mine.py:MyRule"),
        ("mine.py:Mine", "no rule file mine.py"),
        (3, "is not a rule"),
    ],
)
def test_a_wrong_rule_is_refused_with_the_fix(healthy, rule, said):
    with pytest.raises(SMDebugError) as error:
        check(healthy, rule)
    assert said in str(error.value)


def test_rules_asked_for_twice_get_names_of_their_own(healthy):
    findings = check(healthy, ["dead_relu", "DeadRelu:threshold_layer=0,threshold_inactivity=99"])
    assert [(f.rule, f.status) for f in findings] == [
        ("DeadRelu-2", "IssuesFound"),
        ("DeadRelu", "NoIssuesFound"),
    ]


words = st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True)
values = st.lists(
    st.sampled_from(["1e-3", "a", "(b,c=d)", "x{1,2}", "s3://b/k.py", "[,=]"]), min_size=1
)


@given(st.dictionaries(words, values.map(",".join)), st.sampled_from([None, "C:/a b/r.py"]))
def test_a_rules_text_round_trips(parameters, source):
    listed = ",".join(f"{key}={value}" for key, value in parameters.items())
    text = f"{source}:Mine:{listed}" if source else f"AllZero:{listed}"
    assert RuleSpec.parse(text) == RuleSpec(
        "Mine" if source else "AllZero", parameters, source=source
    )


@given(st.sampled_from(sorted(BUILT_IN)), st.data())
def test_any_parameter_text_is_taken_or_refused_clearly(name, drawn):
    keys = sorted(BUILT_IN[name].parameters()) or ["x"]
    text = drawn.draw(st.text(max_size=6) | st.sampled_from(["nan", "-1", "1e999", "0", ","]))
    try:
        (detector,) = build(RuleSpec(name, {drawn.draw(st.sampled_from(keys)): text}))
    except SMDebugValueError as error:
        assert name in str(error)
    else:
        assert detector.name == name


@pytest.mark.parametrize(
    ("alone", "in_a_set", "expected"),
    [
        (["NoIssuesFound"], ["NoIssuesFound", "NotEnoughData"], 0),
        (["NotEnoughData", "Error"], ["IssuesFound"], 1),
        (["NoIssuesFound", "NotEnoughData"], [], 2),
        ([], ["NotEnoughData", "NotEnoughData"], 2),
        ([], ["NoIssuesFound", "Error"], 2),
        ([], [], 2),
    ],
)
def test_exit_status(alone, in_a_set, expected):
    findings = [Finding(f"r{n}", Status(status), "") for n, status in enumerate(alone)]
    findings += [Finding("m", Status(status), "", part_of="set") for status in in_a_set]
    assert exit_status(findings) == expected


def test_a_finding_is_strict_json(run):
    record(run, [{"w": [np.nan, 1]}])
    finding = one(run, "TensorVariance:tensor_regex=w,max_threshold=1")
    content = json.loads(json.dumps(finding.to_dict(), allow_nan=False))
    assert content["evidence"]["variance"] == "NaN" and Finding.from_dict(content) == finding
