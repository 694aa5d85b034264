"""The steps or the time for which a costly kind of profiling is on."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum

from smdebug_lite.core.patterns import finder


class cProfileTimer(Enum):
    """The clock that cProfile reads. DEFAULT takes the other three in turn, one a step."""

    TOTAL_TIME = "total_time"
    CPU_TIME = "cpu_time"
    OFF_CPU_TIME = "off_cpu_time"
    DEFAULT = "default"


@dataclass
class ProfilingRange:
    """A range of steps or of Unix time, without its end. With no field set, it is off.

    A missing start means the first step asked about, and a missing length one step. The first call
    of `covers` fills them in, with `end_step` or `end_time`.
    """

    start_step: int | None = None
    num_steps: int | None = None
    start_time_in_sec: float | None = None
    duration_in_sec: float | None = None
    end_step: int | None = field(default=None, init=False)
    end_time: float | None = field(default=None, init=False)

    def is_enabled(self) -> bool:
        """Whether a range is set."""
        given = self.start_step, self.num_steps, self.start_time_in_sec, self.duration_in_sec
        return any(value is not None for value in given)

    def counts_steps(self) -> bool:
        """Whether it is a range of steps."""
        return self.start_step is not None or self.num_steps is not None

    def covers(self, step: int, time_s: float) -> bool:
        """Whether the step that begins at this time lies in the range."""
        if self.counts_steps():
            self.start_step = step if self.start_step is None else self.start_step
            self.num_steps = self.num_steps or 1
            self.end_step = self.start_step + self.num_steps
            return self.start_step <= step < self.end_step
        if not self.is_enabled():
            return False
        if self.start_time_in_sec is None:
            self.start_time_in_sec = time_s
        if self.duration_in_sec is not None:
            self.end_time = self.start_time_in_sec + self.duration_in_sec
            return self.start_time_in_sec <= time_s < self.end_time
        if self.end_step is None and time_s >= self.start_time_in_sec:
            self.end_step = step + 1
        return step + 1 == self.end_step

    def is_over(self, step: int, time_s: float) -> bool:
        """Whether the range, as `covers` has filled it in, ended before this step."""
        if self.end_step is not None:
            return step >= self.end_step
        return self.end_time is not None and time_s >= self.end_time


@dataclass
class DataloaderRange(ProfilingRange):
    """When to time the data loader. `metrics_regex` must match the start of a span's name."""

    metrics_regex: re.Pattern[str] | None = None

    def wants(self, name: str) -> bool:
        """Whether to keep spans of this name."""
        return self.metrics_regex is None or finder(self.metrics_regex, at_start=True)(name)


@dataclass
class PythonRange(ProfilingRange):
    """When to profile Python calls, and with what."""

    profiler_name: str | None = None
    cprofile_timer: cProfileTimer | None = None
