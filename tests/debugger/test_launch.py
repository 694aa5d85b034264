import json
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from smdebug_lite.debugger import (
    CollectionConfig,
    DebuggerHookConfig,
    DetailedProfilingConfig,
    FrameworkProfile,
    ProfilerConfig,
    ProfilerRule,
    Rule,
    TensorBoardOutputConfig,
    launch,
    rule_configs,
)
from smdebug_lite.exceptions import SMDebugError
from smdebug_lite.profiler import LocalSystemMetricsReader
from smdebug_lite.rules import Rule as OwnRule
from smdebug_lite.rules import check, live
from tests.rules import plain_job
from tests.scripts import ROOT, run_script

EVERY_STEP = DebuggerHookConfig(hook_parameters={"save_interval": "1"})


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Launches the plain job with these arguments, or another command, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    jobs = []

    def start(command, debugger_hook_config=EVERY_STEP, **options):
        if isinstance(command, str) and command[0].isdigit():
            command = [plain_job.__file__, *command.split()]
        jobs.append(launch(command, debugger_hook_config, stdout=subprocess.DEVNULL, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job._process.kill()
        job.wait(60)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def config_of(job, name="debughookconfig"):
    return json.loads(Path(job.out_dir, "config", f"{name}.json").read_text())


def test_a_pytorch_job_is_stopped_by_its_rule(start, tmp_path):
    source = """
        import time, torch
        import smdebug_lite.pytorch as smd
        from tests.rules.jobs import Net, data

        model, hook = Net(), smd.get_hook(create_if_not_exists=True)
        hook.register_module(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(100_000):
            if step == 5:
                model.second.bias.data.fill_(-100)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(data(step)[0]), data(step)[1]).backward()
            optimizer.step()
            time.sleep(0.02)
        """
    (tmp_path / "my train.py").write_text(textwrap.dedent(source))
    heard = []
    actions = rule_configs.ActionList(rule_configs.StopTraining(), heard.append)
    rules = [
        Rule.sagemaker(rule_configs.dead_relu(), actions=actions),
        Rule.sagemaker(rule_configs.exploding_tensor()),
        Rule.sagemaker(rule_configs.saturated_activation(), name="Saturation"),
        ProfilerRule.sagemaker(rule_configs.OverallFrameworkMetrics()),
    ]
    job = start("my train.py", rules=rules, tensorboard_output_config=TensorBoardOutputConfig("tb"))
    assert (job.status, set(job.rule_statuses.values())) == ("InProgress", {"InProgress"})
    assert (job.wait(120), job.status) == (3, "Stopped")
    assert list(job.rule_statuses.values()) == ["IssuesFound"] + ["NoIssuesFound"] * 3
    assert [(f.step, f.where) for f in heard] == [(5, "second_relu_output_0")]
    assert "at step 5" in job.rule_job_summary()[0]["StatusDetails"]
    assert job.trial.loaded_all_steps and job.trial.tensor_names(collection="gradients")
    assert list((tmp_path / "tb").rglob("*tfevents*"))
    assert Path(job.out_dir).parent == tmp_path / "smdebug_runs"
    rules[0].actions = None
    answers = [{**f.to_dict(), "actions": []} for f in job.findings]
    assert answers == [finding.to_dict() for finding in check(job.out_dir, rules)]


def test_rules_that_crash_or_hang_harm_neither_the_job_nor_the_others(start, tmp_path, monkeypatch):
    source = """
        import os, signal, time
        from smdebug_lite.rules import Rule

        class Mine(Rule):
            def __init__(self, base_trial, fate):
                super().__init__(base_trial)
                self.fate = fate

            def invoke_at_step(self, step):
                print("chatter")
                if self.fate == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                if self.fate == "hangs":
                    time.sleep(600)
                return {}[self.fate] if self.fate == "raises" else {"pid": os.getpid()}
        """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))

    class InThisProcess(OwnRule):
        def invoke_at_step(self, step):
            return step == 1

    fates = ("dies", "hangs", "raises", "fires")
    rules = [
        Rule.custom(fate, source="mine.py", rule_to_invoke="Mine", rule_parameters={"fate": fate})
        for fate in fates
    ]
    job = start("5 nan=3", rules=[*rules, "ExplodingTensor", InThisProcess])
    until(lambda: list(job.rule_statuses.values()).count("InProgress") == 1)
    monkeypatch.setattr(live, "PATIENCE_SECONDS", 0.1)
    assert (job.wait(60), job.status) == (0, "Completed")
    assert list(job.rule_statuses.values()) == ["Error"] * 3 + ["IssuesFound"] * 3
    found = {finding.rule: finding for finding in job.findings}
    said = ("signal 9", "no further", "KeyError", "condition is met")
    assert all(word in found[fate].message for fate, word in zip(fates, said, strict=True))
    assert found["fires"].evidence["pid"] != job.pid


def test_a_stalled_job_is_interrupted_and_closes_its_run(start):
    parameters = {"threshold": "3", "stop_training_on_fire": "True"}
    rule = Rule.sagemaker(rule_configs.stalled_training_rule(), rule_parameters=parameters)
    job = start("9 hang=4", rules=rule, stop_grace_seconds=0.2, stderr=subprocess.DEVNULL)
    job.wait(60)
    assert (job.status, job.findings[0].step) == ("Stopped", 4)
    assert Path(job.out_dir, "training_job_end.ts").exists()


def test_profiling_is_switched_on_changed_and_off_in_mid_run(start):
    job = start("99999 pause=0.02")

    def samples():
        return len(
            LocalSystemMetricsReader(job.profiler_dir).get_events(0, 1e18, event_type="memory")
        )

    def is_quiet():
        before = samples()
        time.sleep(1)
        return samples() == before

    job.trial.wait_for_steps([3])
    assert samples() == 0
    detailed = FrameworkProfile(detailed_profiling_config=DetailedProfilingConfig(start_step=10**6))
    job.update_profiler(system_monitor_interval_millis=100, framework_profile_params=detailed)
    job.update_profiler(rules=[ProfilerRule.sagemaker(rule_configs.OverallSystemUsage())])
    written = config_of(job, "profilerconfig")
    assert written["ProfilingIntervalInMilliseconds"] == 100
    assert "DetailedProfilingConfig" in written["ProfilingParameters"]
    until(lambda: samples() >= 3)
    job.update_profiler(disable_framework_metrics=True)
    assert list(config_of(job, "profilerconfig")["ProfilingParameters"]) == ["LocalPath"]
    job.disable_profiling()
    until(is_quiet)
    with pytest.raises(ValueError, match="100, 200, 500, 1000, 5000, 60000"):
        job.update_profiler(system_monitor_interval_millis=300)
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    job.stop()
    assert (job.wait(60), job.rule_statuses) == (0, {"OverallSystemUsage": "NoIssuesFound"})
    with pytest.raises(SMDebugError, match="has ended"):
        job.disable_profiling()


def test_the_rules_collections_join_the_hooks(start):
    own = [CollectionConfig("gradients", {"save_interval": "7"})]
    hook = DebuggerHookConfig(None, "/opt/ml/output/tensors", None, own)
    rules = [
        Rule.sagemaker(rule_configs.vanishing_gradient()),
        Rule.sagemaker(rule_configs.dead_relu()),
        Rule.sagemaker(rule_configs.feature_importance_overweight()),
        "UnchangedTensor:collection_names=biases,nowhere,tensor_regex=conv",
    ]
    job = start("8", hook, rules=rules)
    listed = config_of(job)["CollectionConfigurations"]
    assert {entry["CollectionName"]: entry.get("CollectionParameters") for entry in listed} == {
        "gradients": {"save_interval": "7"},
        "relu_output": {"include_regex": ".*relu_output", "save_interval": "500"},
        "feature_importance": {"include_regex": "^feature_importance", "save_interval": "500"},
        "biases": None,
        "UnchangedTensor": {"include_regex": "conv"},
    }
    assert job.wait(60) == 0 and job.trial.tensor("gradient/w").steps() == [0, 7]


def test_a_run_is_resumed_only_on_request(start):
    assert start("2", out_dir="run").wait(60) == 0
    with pytest.raises(SMDebugError, match="resume"):
        start("2", out_dir="run")
    hook = DebuggerHookConfig("run", None, {"save_interval": "1", "resume": "true"})
    job = start("3 nan=1 pause=0.3", hook, rules="ExplodingTensor")
    assert (job.wait(60), job.findings[0].step) == (0, 3)


def test_a_script_without_a_hook_is_told_so(start, tmp_path, warned):
    (tmp_path / "a.py").write_text("import sys; sys.exit(int(sys.argv[1] == '$(x) y') + 2)")
    job = start("a.py '$(x) y'", rules="VanishingGradient")
    assert (job.wait(60), job.status) == (3, "Failed")
    assert job.rule_statuses == {"VanishingGradient": "NotEnoughData"} and "get_hook" in warned[0]
    with pytest.raises(SMDebugError, match="get_hook"):
        _ = job.trial


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"profiler_config": ProfilerConfig(None, 123)},
            "100, 200, 500, 1000, 5000, 60000, not 123",
        ),
        ({"profiler_config": ProfilerConfig(None, 0)}, "60000, not 0"),
        ({"profiler_config": {}}, "must be a ProfilerConfig"),
        ({"rules": [rule_configs.dead_relu()]}, "Rule.sagemaker"),
        ({"rules": [Rule.sagemaker(rule_configs.all_zero())]}, "collection_names"),
        ({"rules": [Rule.custom("n", "image", "ml.t3.medium", 1)]}, "source="),
        ({"rules": "Overfit", "debugger_hook_config": False}, "switches the hook off"),
        (
            {"debugger_hook_config": DebuggerHookConfig(None, None, {"save_interval": "x"})},
            "debugger_hook_config: save_interval",
        ),
        ({"command": "missing.py"}, "no script"),
        ({"command": ["no-such-program"]}, "Cannot start"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(start, tmp_path, options, said):
    with pytest.raises(SMDebugError) as error:
        start(**{"command": "1", **options})
    assert said in str(error.value) and list(tmp_path.iterdir()) == []


def test_python_waits_for_the_job_and_its_actions_without_wait(tmp_path):
    source = """
        import sys
        from smdebug_lite.debugger import launch
        command = [sys.argv[1], "2", "nan=0"]
        launch(command, rules="ExplodingTensor", actions=lambda f: print(f.step))
        """
    out, err = run_script(tmp_path, source, plain_job.__file__)
    assert sorted(out.splitlines()) == ["0", "last step 1"]
    assert "Job completed. Rules: ExplodingTensor IssuesFound." in err
