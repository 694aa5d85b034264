"""The profiler's settings, and following their file as it appears, changes and goes."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from smdebug_lite.core import environment
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.log import logger
from smdebug_lite.core.values import (
    closest,
    known_keys,
    to_bool,
    to_float,
    to_int,
    to_patterns,
    to_text,
)
from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugValueError
from smdebug_lite.profiler.ranges import DataloaderRange, ProfilingRange, PythonRange, cProfileTimer
from smdebug_lite.storage.config_file import parse_config, read_config
from smdebug_lite.storage.store import is_remote, location

SAGEMAKER_OUTPUT = "/opt/ml/output/profiler"
SHORTEST_INTERVAL_MS = 100
CPROFILE, PYINSTRUMENT = "cprofile", "pyinstrument"

_INTERVAL = "ProfilingIntervalInMilliseconds"
_TOP_KEYS = ("ProfilingParameters", _INTERVAL, "DisableProfiler", "S3OutputPath", "LocalPath")
_RANGE_KEYS = ("StartStep", "NumSteps", "StartTimeInSecSinceEpoch", "DurationInSeconds", "Duration")
_SECTIONS = {
    "DetailedProfilingConfig": (),
    "DataloaderProfilingConfig": ("MetricsRegex",),
    "PythonProfilingConfig": ("ProfilerName", "cProfileTimer"),
    "SMDataParallelProfilingConfig": (),
}
_WITHOUT_EFFECT = (
    "HorovodProfilingConfig",
    "SMDataParallelProfilingConfig",
    "CPUProfilingDuration",
    "SMPFileRotationSecs",
)
_FILE_KEYS = (
    "RotateMaxFileSizeInBytes",
    "RotateFileCloseIntervalInSeconds",
    "FileOpenFailThreshold",
)
_PARAMETER_KEYS = ("LocalPath", _INTERVAL, *_FILE_KEYS, *_SECTIONS, *_WITHOUT_EFFECT)

__all__ = ["MetricsCategory", "ProfilerConfigParser"]

# Some file systems keep times this coarsely, so a file this young may change and look the same.
_CLOCK_GRAIN_S = 2


@dataclass(frozen=True)
class RotationPolicy:
    """A timeline file is finished at this many bytes, or after this many seconds."""

    file_max_size: int = 10 * 2**20
    file_close_interval: float = 60


@dataclass(frozen=True)
class TraceFileConfig:
    """After more than `file_open_fail_threshold` failures in a row, writing is given up."""

    rotation_policy: RotationPolicy = RotationPolicy()
    file_open_fail_threshold: int = 50


@dataclass(eq=False)
class ProfilerConfig:
    """What a config file asks for."""

    # The folder of the latest hook, so that a script's own parser names the place that is in use.
    latest_run_dir: ClassVar[str | None] = None

    given_path: str = SAGEMAKER_OUTPUT
    interval_ms: int = 500
    trace_file: TraceFileConfig = TraceFileConfig()
    detailed_profiling_config: ProfilingRange = field(default_factory=ProfilingRange)
    dataloader_profiling_config: DataloaderRange = field(default_factory=DataloaderRange)
    python_profiling_config: PythonRange = field(default_factory=PythonRange)
    smdataparallel_profiling_config: ProfilingRange = field(default_factory=ProfilingRange)

    @property
    def local_path(self) -> str:
        """The folder that gets the profiles."""
        return self.path_for(self.latest_run_dir or self.given_path)

    def path_for(self, run_dir: str) -> str:
        """The folder that gets this run's profiles. SageMaker's default holds only in SageMaker."""
        is_default = self.given_path.rstrip("/") == SAGEMAKER_OUTPUT
        return run_dir if is_default and not environment.in_sagemaker() else self.given_path


class Parsed(NamedTuple):
    """A config, or None for off; the wrong values that were left out; and remarks on the rest."""

    config: ProfilerConfig | None
    mistakes: list[str]
    remarks: list[str]


def parse_profiler_config(document: Mapping[str, Any]) -> Parsed:
    """Read a config file's object. A wrong value costs its own part; a wrong shape raises."""
    top, remarks = known_keys("the profiler config", document, (*_TOP_KEYS, *_PARAMETER_KEYS))
    if to_bool("DisableProfiler", top.get("DisableProfiler", False)):
        return Parsed(None, [], [])
    section = _as_object("ProfilingParameters", top.get("ProfilingParameters"))
    parameters, unknown = known_keys("ProfilingParameters", section, _PARAMETER_KEYS)
    remarks += unknown
    parameters = {key: top[key] for key in _PARAMETER_KEYS if key in top} | parameters
    if not (section or parameters):
        return Parsed(None, [], remarks)

    config = ProfilerConfig(_folder(parameters.get("LocalPath", SAGEMAKER_OUTPUT)))
    mistakes: list[str] = []
    with _noting(mistakes, "The default applies."):
        interval = parameters.get(_INTERVAL, config.interval_ms)
        config.interval_ms = to_int(_INTERVAL, interval, SHORTEST_INTERVAL_MS)
    with _noting(mistakes, "The defaults for rotation and failures apply."):
        config.trace_file = _trace_file(parameters)
    for name, more_keys in _SECTIONS.items():
        with _noting(mistakes, f"{name} is off."):
            section = _as_object(name, parameters.get(name))
            entries, unknown = known_keys(name, section, (*_RANGE_KEYS, *more_keys))
            remarks += unknown
            if entries := {key: value for key, value in entries.items() if value != ""}:
                attribute = name.removesuffix("ProfilingConfig").lower() + "_profiling_config"
                setattr(config, attribute, _range(name, entries))
    if idle := [key for key in _WITHOUT_EFFECT if parameters.get(key)]:
        remarks.append(f"These profiler settings are accepted and do nothing: {', '.join(idle)}.")
    return Parsed(config, mistakes, remarks)


@contextmanager
def _noting(mistakes: list[str], outcome: str) -> Iterator[None]:
    try:
        yield
    except SMDebugValueError as error:
        mistakes.append(f"{error}\n{outcome}")


def _folder(path: object) -> str:
    if is_remote(path):
        return location("LocalPath", path)
    if not isinstance(path, str) or not path.strip() or "://" in path:
        raise SMDebugValueError(
            f"LocalPath must name a local folder or s3://..., not {path!r:.80}."
        )
    return os.path.expanduser(to_text("LocalPath", path))


def _as_object(name: str, value: Any) -> Any:
    """The object itself, from one or from a string that holds one, as the SDK writes it."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    if '"' not in value:
        value = value.replace("'", '"')  # A Python dict's repr.
    # The SDK does not escape the regex that it embeds.
    value = re.sub(r'\\[\\"]|(\\)', lambda match: "\\\\" if match[1] else match[0], value)
    return parse_config(value, f"text of {name}")


def _trace_file(parameters: dict[str, Any]) -> TraceFileConfig:
    size, interval, threshold = _FILE_KEYS
    return TraceFileConfig(
        RotationPolicy(
            to_int(size, parameters.get(size, RotationPolicy.file_max_size), minimum=1),
            to_float(interval, parameters.get(interval, RotationPolicy.file_close_interval), True),
        ),
        to_int(threshold, parameters.get(threshold, TraceFileConfig.file_open_fail_threshold)),
    )


def _range(name: str, entries: dict[str, Any]) -> ProfilingRange:
    def read(key: str, convert: Any, limit: int | bool) -> Any:
        return convert(f"{key} in {name}", entries[key], limit) if key in entries else None

    steps = read("StartStep", to_int, 0), read("NumSteps", to_int, 1)
    start = read("StartTimeInSecSinceEpoch", to_float, False)
    duration = read("DurationInSeconds", to_float, True) or read("Duration", to_float, True)
    if steps != (None, None) and (start, duration) != (None, None):
        raise SMDebugValueError(
            f"{name} mixes steps and times. Give StartStep and NumSteps, or else "
            "StartTimeInSecSinceEpoch and DurationInSeconds."
        )
    if start is not None and start > 1e11:
        raise SMDebugValueError(
            f"StartTimeInSecSinceEpoch in {name} is thousands of years away. Give it in seconds."
        )
    if (*steps, start, duration) == (None,) * 4:
        steps = None, 1
    if name == "DataloaderProfilingConfig":
        patterns = to_patterns("MetricsRegex", entries.get("MetricsRegex", ".*"))
        if len(patterns) != 1:
            raise SMDebugValueError("MetricsRegex must be one regex. Join several with '|'.")
        regex = _caseless(to_text("MetricsRegex", patterns[0]))
        return DataloaderRange(*steps, start, duration, regex)
    if name == "PythonProfilingConfig":
        tool = _choice("ProfilerName", entries, [CPROFILE, PYINSTRUMENT])
        timer = cProfileTimer(_choice("cProfileTimer", entries, [t.value for t in cProfileTimer]))
        return PythonRange(*steps, start, duration, tool, timer if tool == CPROFILE else None)
    return ProfilingRange(*steps, start, duration)


def _caseless(pattern: str) -> re.Pattern[str]:
    # smdebug shows the pattern in lower case. That would alter escapes, groups and classes.
    plain = "\\" not in pattern and "(?" not in pattern and "[" not in pattern
    return re.compile(pattern.lower() if plain else pattern, re.IGNORECASE)


def _choice(key: str, entries: dict[str, Any], choices: list[str]) -> str:
    value = str(entries.get(key, choices[0])).strip().lower()
    if value not in choices:
        raise SMDebugValueError(
            f"{key} must be one of {', '.join(choices)}, not {entries[key]!r:.80}."
            f"{closest(value, choices, limit=1)}"
        )
    return value


class MetricsCategory(Enum):
    """The kinds of profiling that have a range."""

    DETAILED_PROFILING = 1
    DATALOADER_PROFILING = 2
    PYTHON_PROFILING = 3
    SMDATAPARALLEL_PROFILING = 4


def config_path() -> str:
    """The file that the environment names, or SageMaker's."""
    path = os.environ.get(environment.PROFILER_CONFIG) or environment.DEFAULT_PROFILER_CONFIG
    return os.path.abspath(os.path.expanduser(path))


class ProfilerConfigParser:
    """The config in `path`, by default the file that SMPROFILER_CONFIG_PATH names.

    `config` is None while profiling is off. Nothing here raises because of the file: a wrong edit
    keeps the config that was in force, and each mistake is logged once.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.config: ProfilerConfig | None = None
        self._path = path
        self._signature: object = None
        self._document: dict[str, Any] | None = None
        self._tolerated: list[str] = []
        self._complaint: str | None = None
        self._remarked: set[str] = set()
        self.load_config()

    @property
    def profiling_enabled(self) -> bool:
        """Whether the file asks for any profiling."""
        return self.config is not None

    def load_config(self) -> None:
        """Look at the file again. While its content stays the same, so does `config`."""
        path = os.fspath(self._path or config_path())
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            self._switch_off()
            return
        signature = path, status.st_ino, status.st_size, status.st_mtime_ns
        if signature == self._signature:
            return
        self._signature = signature if abs(time.time() - status.st_mtime) > _CLOCK_GRAIN_S else None
        try:
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe could block for ever.
                raise SMDebugValueError(f"The profiler config {path} must be a JSON file.")
            self._apply(read_config(path, "profiler config"), path)
        except SMDebugFileNotFoundError:
            self._switch_off()
        except SMDebugValueError as error:
            complaint = str(error) if path in str(error) else f"In {path}: {error}"
            if complaint != self._complaint:
                outcome = "The last good config stays." if self.config else "Profiling is off."
                logger.warning(f"{complaint} {outcome}")
            self._complaint = complaint
        else:
            self._complaint = None

    def should_save_metrics(
        self,
        metrics_category: MetricsCategory,
        current_step: int,
        metrics_name: str | None = None,
        current_time: float | None = None,
    ) -> bool:
        """Whether this kind of profiling is on at this step and Unix time (default: now)."""
        if self.config is None:
            return False
        wanted = getattr(self.config, f"{metrics_category.name.lower()}_config")
        if isinstance(wanted, DataloaderRange) and metrics_name and not wanted.wants(metrics_name):
            return False
        return bool(
            wanted.covers(current_step, now_us() / 1e6 if current_time is None else current_time)
        )

    def _switch_off(self) -> None:
        self.config = self._document = self._signature = self._complaint = None

    def _apply(self, document: dict[str, Any], path: str) -> None:
        if repr(document) == repr(self._document):  # By text, since NaN equals nothing.
            return
        config, mistakes, remarks = parse_profiler_config(document)
        new = [mistake for mistake in mistakes if mistake not in self._tolerated]
        if new and self.config is not None:
            raise SMDebugValueError(" ".join(mistake.rpartition("\n")[0] for mistake in new))
        self.config, self._document, self._tolerated = config, document, mistakes
        for message in (*(f"In {path}: {m}".replace("\n", " ") for m in mistakes), *remarks):
            if message not in self._remarked:
                self._remarked.add(message)
                logger.warning(message)
