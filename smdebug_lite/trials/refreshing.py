"""Holding trials still, or letting them follow their runs, for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from smdebug_lite.trials.trial import Trial

Trials = TypeVar("Trials", bound=Trial | Sequence[Trial])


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
