"""Follows the profiler's config file as it appears, changes and goes."""

from __future__ import annotations

import os
import stat
import time
from enum import Enum
from typing import Any

from smdebug_lite.core import environment
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.log import logger
from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugValueError
from smdebug_lite.profiler.config import ProfilerConfig, parse_profiler_config
from smdebug_lite.profiler.ranges import DataloaderRange
from smdebug_lite.storage.config_file import read_config

__all__ = ["MetricsCategory", "ProfilerConfigParser"]

# Some file systems keep times this coarsely, so a file this young may change and look the same.
_CLOCK_GRAIN_S = 2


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
