"""A rule with its parameters, collections, actions and image, as SageMaker is sent it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from smdebug_lite.core.values import closest
from smdebug_lite.debugger import rule_configs
from smdebug_lite.debugger.hook_config import CollectionConfig
from smdebug_lite.debugger.profiler_config import Profiler
from smdebug_lite.exceptions import SMDebugRuntimeError, SMDebugTypeError, SMDebugValueError
from smdebug_lite.rules.actions import (
    SMS,
    ActionList,
    Email,
    StopTraining,
    as_actions,
    parse_actions,
)
from smdebug_lite.rules.catalog import RuleSpec

framework_name = "debugger"  # The key of these images in the SDK's own table.

DETAILED = "DetailedProfilerProcessingJobConfig"

# AWS's account in each region.
_RULE_ACCOUNTS = {
    "af-south-1": 314341159256,
    "ap-east-1": 199566480951,
    "ap-northeast-1": 430734990657,
    "ap-northeast-2": 578805364391,
    "ap-northeast-3": 479947661362,
    "ap-south-1": 904829902805,
    "ap-southeast-1": 972752614525,
    "ap-southeast-2": 184798709955,
    "ca-central-1": 519511493484,
    "cn-north-1": 618459771430,
    "cn-northwest-1": 658757709296,
    "eu-central-1": 482524230118,
    "eu-north-1": 314864569078,
    "eu-south-1": 563282790590,
    "eu-west-1": 929884845733,
    "eu-west-2": 250201462417,
    "eu-west-3": 447278800020,
    "me-south-1": 986000313247,
    "sa-east-1": 818342061345,
    "us-east-1": 503895931360,
    "us-east-2": 915447279597,
    "us-gov-west-1": 515509971035,
    "us-west-1": 685455198987,
    "us-west-2": 895741380848,
}
_DETAILED_ACCOUNTS = {
    region: _RULE_ACCOUNTS[region]
    for region in ("eu-central-1", "eu-west-1", "us-east-1", "us-east-2", "us-west-2")
} | {"il-central-1": 216881608335}

_DEFAULT_IMAGE = "DEFAULT_RULE_EVALUATOR_IMAGE"
_OTHER_TRIAL = "other_trial_"


def get_rule_container_image_uri(name: str | None = None, region: str | None = None) -> str:
    """The image for a rule of this name. A lone argument is the region, as in the older SDK."""
    if region is None:
        name, region = None, name
    image, accounts = "sagemaker-debugger-rules", _RULE_ACCOUNTS
    if name and name.startswith(DETAILED):
        image, accounts = "detailed-profiler-processing", _DETAILED_ACCOUNTS
    if region is None or region not in accounts:
        hint = closest(str(region), accounts) or f" Choose from {', '.join(accounts)}."
        raise SMDebugValueError(f"AWS has no {image} image in the region {region!r:.80}.{hint}")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{accounts[region]}.dkr.ecr.{region}.{domain}/{image}:latest"


@dataclass
class RuleBase:
    """What both kinds of rule have. A local job uses only the name and the parameters."""

    name: str
    image_uri: str | None
    instance_type: str | None
    container_local_output_path: str | None
    s3_output_path: str | None
    volume_size_in_gb: int | None
    rule_parameters: dict[str, Any] | None

    def _to_request_dict(self) -> dict[str, Any]:
        optional = {
            "InstanceType": self.instance_type,
            "VolumeSizeInGB": self.volume_size_in_gb,
            "LocalPath": self.container_local_output_path,
            "S3OutputPath": self.s3_output_path,
            "RuleParameters": self.rule_parameters,
        }
        request = {"RuleConfigurationName": self.name, "RuleEvaluatorImage": self.image_uri}
        return request | {key: value for key, value in optional.items() if value}

    def _to_spec(self) -> RuleSpec:
        parameters = dict(self.rule_parameters or {})
        rule, source = parameters.pop("rule_to_invoke", None), parameters.pop("source_s3_uri", None)
        if rule is None:
            raise SMDebugValueError(
                f"Rule {self.name} is only a container image, which a local job cannot run. "
                "Give it source='my_rule.py' and rule_to_invoke='MyRule'."
            )
        if others := [key for key in parameters if key.startswith(_OTHER_TRIAL)]:
            parameters["other_trials"] = [parameters.pop(key) for key in others]
        written = parameters.pop("action_json", None)
        actions = getattr(self, "actions", None) or parse_actions(written)
        return RuleSpec(
            rule, parameters, actions, self.name, source, isinstance(self, ProfilerRule)
        )


class Rule(RuleBase):
    """A rule on tensors. Make one with `Rule.sagemaker` or `Rule.custom`."""

    def __init__(
        self,
        name: str,
        image_uri: str | None,
        instance_type: str | None,
        container_local_output_path: str | None,
        s3_output_path: str | None,
        volume_size_in_gb: int | None,
        rule_parameters: dict[str, Any] | None,
        collections_to_save: list[CollectionConfig] | None,
        actions: Any = None,
    ) -> None:
        paths = container_local_output_path, s3_output_path
        super().__init__(name, image_uri, instance_type, *paths, volume_size_in_gb, rule_parameters)
        self.collection_configs = collections_to_save
        self.actions = actions

    @classmethod
    def sagemaker(
        cls,
        base_config: Mapping[str, Any],
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Iterable[str] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: list[CollectionConfig] | None = None,
        actions: Any = None,
    ) -> Rule:
        """A built-in rule, from a function of `rule_configs`."""
        if not isinstance(base_config, Mapping) or "DebugRuleConfiguration" not in base_config:
            raise SMDebugTypeError(
                "Rule.sagemaker takes what a function of rule_configs returns, as in "
                f"rule_configs.dead_relu(), not {base_config!r:.80}. "
                "For a profiler rule, use ProfilerRule.sagemaker."
            )
        if "rule_to_invoke" in (rule_parameters or {}):
            raise SMDebugRuntimeError(
                "A built-in rule's rule_to_invoke is fixed. Leave it out, or use Rule.custom."
            )
        own = base_config["DebugRuleConfiguration"]
        parameters = _other_trials(other_trials_s3_input_paths) | own.get("RuleParameters", {})
        presets = [
            CollectionConfig(entry["CollectionName"], entry.get("CollectionParameters", {}))
            for entry in base_config.get("CollectionConfigurations", ())
        ]
        return cls(
            name or own["RuleConfigurationName"],
            _DEFAULT_IMAGE,
            None,
            container_local_output_path,
            s3_output_path,
            None,
            parameters | dict(rule_parameters or {}),
            collections_to_save or presets,
            _checked_actions(actions),
        )

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
        source: str | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        other_trials_s3_input_paths: Iterable[str] | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
        collections_to_save: list[CollectionConfig] | None = None,
        actions: Any = None,
    ) -> Rule:
        """The class `rule_to_invoke` in the file `source`. Only SageMaker needs a container."""
        others = _other_trials(other_trials_s3_input_paths)
        return cls(
            name,
            image_uri,
            instance_type,
            container_local_output_path,
            s3_output_path,
            volume_size_in_gb,
            others | _custom_parameters(source, rule_to_invoke, rule_parameters),
            collections_to_save or [],
            _checked_actions(actions),
        )

    def prepare_actions(self, training_job_name: str) -> None:
        """Put the actions that SageMaker knows into the parameter `action_json`."""
        parameters = self.rule_parameters = self.rule_parameters or {}
        listed = ActionList(*as_actions(self.actions))
        listed.update_training_job_prefix_if_not_specified(training_job_name)
        if isinstance(self.actions, StopTraining | Email | SMS):
            parameters["action_json"] = self.actions.serialize()
        elif isinstance(self.actions, ActionList) or listed.serialize() != "[]":
            parameters["action_json"] = listed.serialize()
        else:
            parameters.pop("action_json", None)

    def to_debugger_rule_config_dict(self) -> dict[str, Any]:
        """Its entry in a request's DebugRuleConfigurations."""
        return self._to_request_dict()


class ProfilerRule(RuleBase):
    """A rule on the profiler's output. Make one with `ProfilerRule.sagemaker` or `.custom`."""

    @classmethod
    def sagemaker(
        cls,
        base_config: rule_configs.ProfilerRuleBase,
        name: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
    ) -> ProfilerRule:
        """A built-in rule, from a class of `rule_configs`."""
        if not hasattr(base_config, "rule_parameters"):
            raise SMDebugTypeError(
                "ProfilerRule.sagemaker takes an object of rule_configs, as in "
                f"rule_configs.BatchSize(), not {base_config!r:.80}. "
                "For a tensor rule, use Rule.sagemaker."
            )
        paths = container_local_output_path, s3_output_path
        name, parameters = name or base_config.rule_name, dict(base_config.rule_parameters)
        return cls(name, _DEFAULT_IMAGE, instance_type, *paths, volume_size_in_gb, parameters)

    @classmethod
    def custom(
        cls,
        name: str,
        image_uri: str | None = None,
        instance_type: str | None = None,
        volume_size_in_gb: int | None = None,
        source: str | None = None,
        rule_to_invoke: str | None = None,
        container_local_output_path: str | None = None,
        s3_output_path: str | None = None,
        rule_parameters: Mapping[str, Any] | None = None,
    ) -> ProfilerRule:
        """The class `rule_to_invoke` in the file `source`. Only SageMaker needs a container."""
        paths = container_local_output_path, s3_output_path
        parameters = _custom_parameters(source, rule_to_invoke, rule_parameters)
        return cls(name, image_uri, instance_type, *paths, volume_size_in_gb, parameters)

    def to_profiler_rule_config_dict(self) -> dict[str, Any]:
        """Its entry in a request's ProfilerRuleConfigurations. The parameters become text."""
        if self.rule_parameters:
            self.rule_parameters.update({k: str(v) for k, v in self.rule_parameters.items()})
        return self._to_request_dict()


def get_default_profiler_rule() -> ProfilerRule:
    """The ProfilerReport rule that an Estimator used to add by itself."""
    name = f"ProfilerReport-{int(time.time())}"
    return ProfilerRule.sagemaker(rule_configs.ProfilerReport(), name)


def get_default_profiler_processing_job(
    instance_type: str | None = None, volume_size_in_gb: int | None = None
) -> ProfilerRule:
    """The rule that processes the later SageMaker Profiler's output. It runs only on SageMaker."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    name = (
        f"{DETAILED}-{time.strftime('%Y-%m-%d-%H-%M-%S', time.gmtime(seconds))}-{milliseconds:03}"
    )
    default, parameters = Profiler(), {"rule_to_invoke": "DetailedProfilerProcessing"}
    instance, volume = (
        instance_type or default.instanceType,
        volume_size_in_gb or default.volumeSizeInGB,
    )
    return ProfilerRule(name, _DEFAULT_IMAGE, instance, None, None, volume, parameters)


def _other_trials(paths: Iterable[str] | None) -> dict[str, Any]:
    listed = [paths] if isinstance(paths, str) else paths or ()
    return {f"{_OTHER_TRIAL}{number}": path for number, path in enumerate(listed)}


def _custom_parameters(
    source: str | None, rule_to_invoke: str | None, own: Mapping[str, Any] | None
) -> dict[str, Any]:
    if bool(source) != bool(rule_to_invoke):
        raise SMDebugValueError(
            "Give both source, the rule's file, and rule_to_invoke, the name of its class."
        )
    named = {"source_s3_uri": source, "rule_to_invoke": rule_to_invoke} if source else {}
    return named | dict(own or {})


def _checked_actions(actions: Any) -> Any:
    try:
        as_actions(actions)
    except SMDebugTypeError as error:
        raise SMDebugRuntimeError(str(error)) from None
    return actions
