"""From a path to the right kind of trial, and holding trials still."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from smdebug_lite.core.values import to_float
from smdebug_lite.storage.places import open_store
from smdebug_lite.storage.store import S3, is_remote, location
from smdebug_lite.trials.finding import require_run
from smdebug_lite.trials.trial import LocalTrial, S3Trial, StepRange, Trial

Trials = TypeVar("Trials", bound=Trial | Sequence[Trial])


if TYPE_CHECKING:
    from smdebug_lite.profiler.trial import ProfilerTrial

Path = str | os.PathLike[str]


@overload
def create_trial(
    path: Path,
    name: str | None = None,
    profiler: Literal[False] = False,
    output_dir: Path | None = None,
    range_steps: StepRange | None = None,
    cache: bool = False,
    *,
    wait: float = 0,
) -> LocalTrial: ...


@overload
def create_trial(
    path: Path,
    name: str | None = None,
    profiler: bool = False,
    output_dir: Path | None = None,
    range_steps: StepRange | None = None,
    cache: bool = False,
    *,
    wait: float = 0,
) -> Any: ...


def create_trial(
    path: Path,
    name: str | None = None,
    profiler: bool = False,
    output_dir: Path | None = None,
    range_steps: StepRange | None = None,
    cache: bool = False,
    *,
    wait: float = 0,
) -> LocalTrial | ProfilerTrial:
    """Open the run in a folder or in S3: its tensors or, with `profiler`, its profiler data.

    `name` defaults to the folder's. `range_steps=(start, end)` keeps the global steps from `start`
    up to, and not including, `end`. `wait` is how many seconds to wait for a job that has yet to
    make the folder. `output_dir` and `cache` are accepted as in smdebug, and change nothing.
    """
    folder = location("path", path)
    name = name or os.path.basename(folder)
    if wait := to_float("wait", wait):
        require_run(open_store(folder), wait, profiler)
    if profiler:
        from smdebug_lite.profiler.trial import ProfilerTrial

        return ProfilerTrial(folder, name)
    if is_remote(folder):
        bucket, _, prefix = folder.removeprefix(S3).partition("/")
        return S3Trial(name, bucket, prefix, range_steps)
    return LocalTrial(name, folder, range_steps)


def no_refresh(trials: Trials) -> AbstractContextManager[Trials]:
    """Within the block, queries of this trial, or list of trials, do not look for new files."""
    return _refreshing(trials, False)


def refresh(trials: Trials) -> AbstractContextManager[Trials]:
    """Within the block, queries look for new files, even inside `no_refresh`."""
    return _refreshing(trials, True)


@contextmanager
def _refreshing(trials: Trials, wanted: bool) -> Iterator[Trials]:
    listed = trials if isinstance(trials, Sequence) else [trials]
    before = [(trial, trial.dynamic_refresh) for trial in listed]
    for trial, _ in before:
        trial.dynamic_refresh = wanted
    try:
        yield trials
    finally:
        for trial, was in before:
            trial.dynamic_refresh = was
