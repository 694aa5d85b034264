"""The config classes of `sagemaker.debugger`, and `launch`, which runs a local job from them.

docs/sagemaker.md is the manual.
"""

from smdebug_lite.core.environment import USE_SMDEBUG as DEBUGGER_FLAG
from smdebug_lite.debugger import rule_configs
from smdebug_lite.debugger.hook_config import (
    CollectionConfig,
    DebuggerHookConfig,
    TensorBoardOutputConfig,
)
from smdebug_lite.debugger.job import LocalJob
from smdebug_lite.debugger.launching import launch
from smdebug_lite.debugger.metrics_config import (
    DataloaderProfilingConfig,
    DetailedProfilingConfig,
    HorovodProfilingConfig,
    PythonProfiler,
    PythonProfilingConfig,
    SMDataParallelProfilingConfig,
    StepRange,
    TimeRange,
    cProfileTimer,
)
from smdebug_lite.debugger.profiler_config import FrameworkProfile, Profiler, ProfilerConfig
from smdebug_lite.debugger.rules import (
    ProfilerRule,
    Rule,
    RuleBase,
    framework_name,
    get_default_profiler_processing_job,
    get_default_profiler_rule,
    get_rule_container_image_uri,
)

__all__ = [
    "DEBUGGER_FLAG",
    "CollectionConfig",
    "DataloaderProfilingConfig",
    "DebuggerHookConfig",
    "DetailedProfilingConfig",
    "FrameworkProfile",
    "HorovodProfilingConfig",
    "LocalJob",
    "Profiler",
    "ProfilerConfig",
    "ProfilerRule",
    "PythonProfiler",
    "PythonProfilingConfig",
    "Rule",
    "RuleBase",
    "SMDataParallelProfilingConfig",
    "StepRange",
    "TensorBoardOutputConfig",
    "TimeRange",
    "cProfileTimer",
    "framework_name",
    "get_default_profiler_processing_job",
    "get_default_profiler_rule",
    "get_rule_container_image_uri",
    "launch",
    "rule_configs",
]
