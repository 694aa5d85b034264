"""Time and load: what a job's steps took, and what the machine did meanwhile.

A hook records them when SMPROFILER_CONFIG_PATH names a config file. The classes here read them.
"""

from smdebug_lite.profiler.merge_timelines import MergedTimeline, MergeUnit
from smdebug_lite.profiler.profiler_data_to_pandas import PandasFrame
from smdebug_lite.profiler.python_profile_analysis import PyinstrumentAnalysis, cProfileAnalysis
from smdebug_lite.profiler.readers import (
    LocalAlgorithmMetricsReader,
    LocalSystemMetricsReader,
    ProfilerSystemEvents,
    SMProfilerEvents,
    TensorboardProfilerEvents,
)

__all__ = [
    "LocalAlgorithmMetricsReader",
    "LocalSystemMetricsReader",
    "MergeUnit",
    "MergedTimeline",
    "PandasFrame",
    "ProfilerSystemEvents",
    "PyinstrumentAnalysis",
    "SMProfilerEvents",
    "TensorboardProfilerEvents",
    "cProfileAnalysis",
]
