"""Looking at a run again and again while its job goes on. Whatever follows a run does it here."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from smdebug_lite.detectors.source import Source
from smdebug_lite.storage import vitals
from smdebug_lite.storage.s3.store import Unreachable
from smdebug_lite.trials.run import REMOTE_LOOK_SECONDS

POLL_SECONDS = 0.25


class Pace:
    """After a piece of work, a rest of `factor` times its CPU time, and of `least_seconds`."""

    def __init__(
        self, factor: float = 0, least_seconds: float = 0, first_seconds: float = 0
    ) -> None:
        self._factor, self._least_seconds = factor, least_seconds
        self._due = time.monotonic() + first_seconds

    def is_due(self) -> bool:
        """Whether the rest is over."""
        return time.monotonic() >= self._due

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around the work, on its own thread."""
        began = time.thread_time()
        try:
            yield
        finally:
            rest = self._factor * (time.thread_time() - began)
            self._due = time.monotonic() + max(rest, self._least_seconds)


def follow(
    source: Source, look: Callable[[], bool], pace: Pace, job_is_gone: threading.Event | None = None
) -> None:
    """Call `look` until it gives True, or `job_is_gone`. An incident cuts a rest short.

    With nobody to tell that the job is gone, so does the run's end.
    """
    source.is_followed = source.run.vitals.holds_few = True
    gone, seen = job_is_gone or threading.Event(), (False, 0)
    pause = REMOTE_LOOK_SECONDS if source.store.remote else POLL_SECONDS
    while not gone.is_set():
        news, is_due = seen, pace.is_due()
        with contextlib.suppress(OSError, Unreachable):
            if not (is_due or source.store.remote):  # There, each question is paid for.
                ended = not job_is_gone and source.run.job.has_ended(look_now=False)
                news = ended, len(source.store.names(vitals.INCIDENTS_FOLDER))
        if is_due or news != seen:
            with pace.working():
                if look():
                    return
        seen = news
        gone.wait(pause)
