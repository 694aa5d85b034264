"""What the profiler records: the system's load, and the framework's work."""

from __future__ import annotations

from typing import Any

from smdebug_lite.debugger.checks import require, require_int, require_positive
from smdebug_lite.debugger.metrics_config import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    HorovodProfilingConfig,
    MetricsConfigBase,
    PythonProfilingConfig,
    SMDataParallelProfilingConfig,
)
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.profiler.config import SAGEMAKER_OUTPUT, RotationPolicy, TraceFileConfig


class FrameworkProfile:
    """The `*_config` given, alone; else all kinds, over the range given or their default steps."""

    def __init__(
        self,
        local_path: str = SAGEMAKER_OUTPUT,
        file_max_size: int = RotationPolicy.file_max_size,
        file_close_interval: float = RotationPolicy.file_close_interval,
        file_open_fail_threshold: int = TraceFileConfig.file_open_fail_threshold,
        detailed_profiling_config: DetailedProfilingConfig | None = None,
        dataloader_profiling_config: DataloaderProfilingConfig | None = None,
        python_profiling_config: PythonProfilingConfig | None = None,
        horovod_profiling_config: HorovodProfilingConfig | None = None,
        smdataparallel_profiling_config: SMDataParallelProfilingConfig | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
    ) -> None:
        require(isinstance(local_path, str), "local_path", "a str", local_path)
        require_int("file_max_size", file_max_size, 1)
        require_positive("file_close_interval", file_close_interval)
        require_int("file_open_fail_threshold", file_open_fail_threshold, 1)
        given: dict[type[MetricsConfigBase], MetricsConfigBase | None] = {
            DetailedProfilingConfig: detailed_profiling_config,
            DataloaderProfilingConfig: dataloader_profiling_config,
            PythonProfilingConfig: python_profiling_config,
            HorovodProfilingConfig: horovod_profiling_config,
            SMDataParallelProfilingConfig: smdataparallel_profiling_config,
        }
        for kind, config in given.items():
            fits = config is None or isinstance(config, MetricsConfigBase)
            require(fits, "Each *_profiling_config", f"a config such as {kind.name}(...)", config)
        span = start_step, num_steps, start_unix_time, duration
        configs = [config for config in given.values() if config]
        configs = configs or [kind(*span, span == (None,) * 4) for kind in given]
        self.profiling_parameters = {
            "LocalPath": local_path,
            "RotateMaxFileSizeInBytes": str(file_max_size),
            "RotateFileCloseIntervalInSeconds": str(file_close_interval),
            "FileOpenFailThreshold": str(file_open_fail_threshold),
            **{config.name: config.to_json_string() for config in configs},
        }


class Profiler:
    """Settings of the later SageMaker Profiler. A local job accepts them, and they do nothing."""

    def __init__(
        self, cpu_profiling_duration: str = "3600", file_rotation_interval: str = "600"
    ) -> None:
        self.profiling_parameters = {}
        for key, name, value in (
            ("CPUProfilingDuration", "cpu_profiling_duration", cpu_profiling_duration),
            ("SMPFileRotationSecs", "file_rotation_interval", file_rotation_interval),
        ):
            seconds = str(value)
            require(seconds.isdecimal() and int(seconds), name, "whole seconds above 0", value)
            self.profiling_parameters[key] = seconds
        self.instanceType, self.volumeSizeInGB = "ml.m5.4xlarge", 128


class ProfilerConfig:
    """Samples the system every `system_monitor_interval_millis` (500), and more on request."""

    def __init__(
        self,
        s3_output_path: str | None = None,
        system_monitor_interval_millis: int | None = None,
        framework_profile_params: FrameworkProfile | None = None,
        profile_params: Profiler | None = None,
        disable_profiler: bool = False,
    ) -> None:
        framework, later = framework_profile_params, profile_params
        fits = isinstance(framework, FrameworkProfile | None)
        require(fits, "framework_profile_params", "a FrameworkProfile", framework)
        require(isinstance(later, Profiler | None), "profile_params", "a Profiler", later)
        if framework and later:
            raise SMDebugValueError("Give framework_profile_params or profile_params, not both.")
        self.s3_output_path = s3_output_path
        self.system_monitor_interval_millis = system_monitor_interval_millis
        self.framework_profile_params = framework
        self.profile_params = later
        self.disable_profiler = disable_profiler

    def _to_request_dict(self) -> dict[str, Any]:
        request: dict[str, Any] = {}
        if self.s3_output_path is not None and self.disable_profiler is False:
            request["S3OutputPath"] = self.s3_output_path
        request["DisableProfiler"] = self.disable_profiler
        if self.system_monitor_interval_millis is not None:
            request["ProfilingIntervalInMilliseconds"] = self.system_monitor_interval_millis
        if settings := self.framework_profile_params or self.profile_params:
            request["ProfilingParameters"] = settings.profiling_parameters
        return request

    @classmethod
    def _to_profiler_disabled_request_dict(cls) -> dict[str, Any]:
        return {"DisableProfiler": True}
