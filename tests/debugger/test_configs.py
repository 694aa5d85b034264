"""sdk_answers.jsonl holds what `sagemaker` 2.257.7 gave or raised for each call."""

import builtins
import json
import time
from importlib import import_module
from pathlib import Path

import botocore.session
import pytest
from botocore.validate import ParamValidator

from smdebug_lite import debugger
from smdebug_lite.debugger import Rule, rule_configs
from smdebug_lite.detectors.builtin import PROFILER_RULES, TENSOR_RULES
from smdebug_lite.exceptions import SMDebugError
from smdebug_lite.profiler.config import parse_profiler_config
from smdebug_lite.rules.catalog import BUILT_IN, as_specs, build

LINES = Path(__file__).with_name("sdk_answers.jsonl").read_text().splitlines()
TENSOR_CONFIGS = [getattr(rule_configs, n) for n in rule_configs.__all__ if n.islower()]
TENSOR_CONFIGS = [config for config in TENSOR_CONFIGS if config.__name__ == "config"]


@pytest.mark.parametrize(
    "answer", [json.loads(line) for line in LINES], ids=lambda answer: answer["call"][:90]
)
def test_a_call_does_what_it_does_in_the_sdk(answer):
    scope = {name: getattr(debugger, name) for name in debugger.__all__}
    if "gives" in answer:
        assert json.dumps(eval(answer["call"], scope)) == json.dumps(answer["gives"])
    else:
        with pytest.raises(getattr(builtins, answer["raises"])) as error:
            eval(answer["call"], scope)
        assert isinstance(error.value, SMDebugError)


def test_a_request_passes_botocores_validation():
    actions = rule_configs.ActionList(
        rule_configs.StopTraining(), rule_configs.Email("a@b.co"), print
    )
    rules = [Rule.sagemaker(config(), actions=actions) for config in TENSOR_CONFIGS]
    for rule in rules:
        rule.prepare_actions("job")
    collections = list({c for rule in rules for c in rule.collection_configs})
    profile = debugger.FrameworkProfile()
    request = {
        "TrainingJobName": "job",
        "AlgorithmSpecification": {"TrainingInputMode": "File"},
        "RoleArn": "arn:aws:iam::123456789012:role/training",
        "OutputDataConfig": {"S3OutputPath": "s3://bucket"},
        "ResourceConfig": {"VolumeSizeInGB": 1},
        "StoppingCondition": {},
        "DebugHookConfig": debugger.DebuggerHookConfig(
            "s3://b", "/l", {"a": "1"}, collections
        )._to_request_dict(),
        "DebugRuleConfigurations": [rule.to_debugger_rule_config_dict() for rule in rules],
        "TensorBoardOutputConfig": debugger.TensorBoardOutputConfig(
            "s3://b", "/l"
        )._to_request_dict(),
        "ProfilerConfig": debugger.ProfilerConfig("s3://b", 500, profile)._to_request_dict(),
        "ProfilerRuleConfigurations": [
            debugger.ProfilerRule.sagemaker(
                rule_configs.StepOutlier()
            ).to_profiler_rule_config_dict(),
            debugger.get_default_profiler_rule().to_profiler_rule_config_dict(),
        ],
    }
    model = botocore.session.get_session().get_service_model("sagemaker")
    shape = model.operation_model("CreateTrainingJob").input_shape
    assert ParamValidator().validate(request, shape).generate_report() == ""
    request["ProfilerConfig"]["ProfilingIntervalInMilliseconds"] = "500"
    assert ParamValidator().validate(request, shape).has_errors()


def test_every_rule_has_a_config_that_the_engine_takes_also_as_text():
    named = {
        config()["DebugRuleConfiguration"]["RuleConfigurationName"] for config in TENSOR_CONFIGS
    }
    for name in (rule.__name__ for rule in PROFILER_RULES):
        rule = debugger.ProfilerRule.sagemaker(getattr(rule_configs, name)())
        rule.to_profiler_rule_config_dict()
        (detector,) = build(*as_specs(rule))
        assert type(detector) is BUILT_IN[name]
    assert named == {"CreateXgboostReport", *(rule.__name__ for rule in TENSOR_RULES)}


def test_our_profiler_reads_what_the_classes_write():
    loader = debugger.DataloaderProfilingConfig(
        start_unix_time=1700000000, duration=9, metrics_regex=r"a\d"
    )
    profile = debugger.FrameworkProfile(dataloader_profiling_config=loader)
    parsed = parse_profiler_config(debugger.ProfilerConfig(None, 200, profile)._to_request_dict())
    read = parsed.config.dataloader_profiling_config
    assert (read.start_time_in_sec, read.duration_in_sec, parsed.mistakes) == (1700000000, 9, [])
    assert (read.metrics_regex.pattern, parsed.config.interval_ms) == (r"a\d", 200)


def test_the_older_sdks_functions():
    region = "us-west-2"
    uri = debugger.get_rule_container_image_uri
    assert uri(region) == uri(region=region) == uri("any", region)
    name, _, seconds = debugger.get_default_profiler_rule().name.partition("-")
    assert name == "ProfilerReport" and abs(int(seconds) - time.time()) < 60


def test_a_lone_email_can_be_prepared():
    rule = Rule.sagemaker(rule_configs.overfit(), actions=rule_configs.Email("a@b.co"))
    rule.prepare_actions("job")
    assert "a@b.co" in rule.rule_parameters["action_json"]


@pytest.mark.parametrize(
    "path",
    [
        "debugger.Rule",
        "framework_profile.FrameworkProfile",
        "metrics_config.StepRange",
        "profiler.Profiler",
        "profiler_config.ProfilerConfig",
        "utils.cProfileTimer",
    ],
)
def test_the_sdks_submodules(path):
    module, name = path.split(".")
    assert getattr(import_module(f"smdebug_lite.debugger.{module}"), name) is getattr(
        debugger, name
    )


def test_a_users_own_profiler_rule_class_does_not_upset_the_report():
    class Mine(rule_configs.ProfilerRuleBase):
        pass

    assert rule_configs.ProfilerReport(BatchSize_window=7).rule_parameters["BatchSize_window"] == 7
