"""When, and how, each kind of framework profiling runs."""

from __future__ import annotations

import re
from enum import Enum
from typing import Any, ClassVar

from smdebug_lite.debugger.checks import InvalidConfig, require, require_int, require_positive
from smdebug_lite.profiler.ranges import cProfileTimer

__all__ = [
    "DataloaderProfilingConfig",
    "DetailedProfilingConfig",
    "HorovodProfilingConfig",
    "MetricsConfigBase",
    "PythonProfiler",
    "PythonProfilingConfig",
    "SMDataParallelProfilingConfig",
    "StepRange",
    "TimeRange",
    "cProfileTimer",
]

_YEAR_10000 = 253_402_300_800


class PythonProfiler(Enum):
    """The tool that profiles Python."""

    CPROFILE = "cprofile"
    PYINSTRUMENT = "pyinstrument"


class StepRange:
    """`num_steps` steps from `start_step`. A missing start is 0; else a missing count is 1."""

    def __init__(self, start_step: int | None, num_steps: int | None) -> None:
        self.start_step = start_step or 0
        self.num_steps = 1 if num_steps is None and start_step is not None else num_steps

    def to_json(self) -> dict[str, Any]:
        """The range's keys in a profiler config."""
        return {"StartStep": self.start_step, "NumSteps": self.num_steps}


class TimeRange:
    """`duration` seconds from `start_unix_time`."""

    def __init__(self, start_unix_time: int | None, duration: float | None) -> None:
        self.start_unix_time, self.duration = start_unix_time, duration

    def to_json(self) -> dict[str, Any]:
        """The range's keys in a profiler config."""
        keys = {"StartTimeInSecSinceEpoch": self.start_unix_time, "Duration": self.duration}
        return {key: value for key, value in keys.items() if value is not None}


class MetricsConfigBase:
    """A range of steps or of time. With neither, or `profile_default_steps`, the class's steps."""

    _default_steps: ClassVar[tuple[int, int]]
    name: str

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
    ) -> None:
        use_default = profile_default_steps
        require(isinstance(use_default, bool), "profile_default_steps", "a bool", use_default)
        timed = (start_unix_time, duration) != (None, None)
        if use_default or not (timed or (start_step, num_steps) != (None, None)):
            start_step, num_steps = self._default_steps
        if start_step is not None:
            require_int("start_step", start_step, 0)
        if num_steps is not None:
            require_int("num_steps", num_steps, 1)
        if start_unix_time is not None:
            valid = isinstance(start_unix_time, int) and abs(start_unix_time) < _YEAR_10000
            require(valid, "start_unix_time", "seconds as in int(time.time())", start_unix_time)
        if duration is not None:
            require_positive("duration", duration)
        if timed and (start_step, num_steps) != (None, None):
            raise InvalidConfig(
                "Give start_step and num_steps, or else start_unix_time and duration, not both."
            )
        self.range = (
            TimeRange(start_unix_time, duration) if timed else StepRange(start_step, num_steps)
        )

    def to_json_string(self) -> str:
        """As the SDK writes it, which is not quite JSON: a comma after each pair, no escapes."""
        pairs = {**self.range.to_json(), **self._more_keys()}.items()
        quoted = ((key, f'"{value}"' if isinstance(value, str) else value) for key, value in pairs)
        return "{" + "".join(f'"{key}": {value}, ' for key, value in quoted) + "}"

    def _more_keys(self) -> dict[str, str]:
        return {}


class DetailedProfilingConfig(MetricsConfigBase):
    """The framework's own profiler: operators and kernels. By default, step 5."""

    name, _default_steps = "DetailedProfilingConfig", (5, 1)


class HorovodProfilingConfig(MetricsConfigBase):
    """For a request to SageMaker. A local job accepts it, and records nothing for it."""

    name, _default_steps = "HorovodProfilingConfig", (13, 1)


class SMDataParallelProfilingConfig(MetricsConfigBase):
    """For a request to SageMaker. A local job accepts it, and records nothing for it."""

    name, _default_steps = "SMDataParallelProfilingConfig", (15, 1)


class DataloaderProfilingConfig(MetricsConfigBase):
    """The data loader's events whose names match `metrics_regex`. By default, step 7."""

    name, _default_steps = "DataloaderProfilingConfig", (7, 1)

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
        metrics_regex: str = ".*",
    ) -> None:
        super().__init__(start_step, num_steps, start_unix_time, duration, profile_default_steps)
        try:
            re.compile(metrics_regex)
        except (re.error, TypeError):
            require(False, "metrics_regex", "a regular expression", metrics_regex)
        self.metrics_regex = metrics_regex

    def _more_keys(self) -> dict[str, str]:
        return {"MetricsRegex": self.metrics_regex}


class PythonProfilingConfig(MetricsConfigBase):
    """Python's functions, with cProfile or pyinstrument. By default, steps 9 to 11."""

    name, _default_steps = "PythonProfilingConfig", (9, 3)

    def __init__(
        self,
        start_step: int | None = None,
        num_steps: int | None = None,
        start_unix_time: int | None = None,
        duration: float | None = None,
        profile_default_steps: bool = False,
        python_profiler: PythonProfiler = PythonProfiler.CPROFILE,
        cprofile_timer: cProfileTimer = cProfileTimer.TOTAL_TIME,
    ) -> None:
        super().__init__(start_step, num_steps, start_unix_time, duration, profile_default_steps)
        tool = python_profiler
        timer = cProfileTimer.DEFAULT if profile_default_steps else cprofile_timer
        require(
            isinstance(tool, PythonProfiler), "python_profiler", "a PythonProfiler member", tool
        )
        require(isinstance(timer, cProfileTimer), "cprofile_timer", "a cProfileTimer member", timer)
        self.python_profiler = tool
        self.cprofile_timer = timer if tool is PythonProfiler.CPROFILE else None

    def _more_keys(self) -> dict[str, str]:
        timer = {"cProfileTimer": self.cprofile_timer.value} if self.cprofile_timer else {}
        return {"ProfilerName": self.python_profiler.value, **timer}
