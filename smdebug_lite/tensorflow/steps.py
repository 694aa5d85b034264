"""Steps that may turn out not to happen.

Keras announces a batch before it knows that the data has one left. Such a step is taken back. The
step before it is then the epoch's last and must take the epoch's logs, so it is kept from readers
until its successor has run.
"""

from __future__ import annotations

from collections.abc import Iterator

from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.capture.session import Session
from smdebug_lite.core.records import StepId


class TentativeSteps:
    """Begins steps, confirms them, takes them back, and counts those that ran unseen."""

    def __init__(self, session: Session) -> None:
        self.previous: OpenStep | None = None
        self._session = session

    def begin(self, hold_previous: bool) -> None:
        """Begin one. `hold_previous`, if the data may have ended."""
        if self.previous is not None:
            self.confirm()
        if (previous := self._session.current) is not None:
            self.previous, previous.held = previous, hold_previous
        self._session.begin_step()

    def confirm(self) -> None:
        """The latest step has taken place, so readers may have the one before."""
        previous, self.previous = self.previous, None
        if previous is not None:
            self._session.published = previous.at
            if previous.held and self._session.recorder:
                previous.held = False
                self._session.recorder.publish_ready()

    def finish(self) -> None:
        """It has run."""
        if self.previous is not None:
            self.confirm()
        if self._session.profiler:
            self._session.profiler.end_step()

    def discard_current(self) -> None:
        """Drop what the latest step has saved."""
        if self._session.current and self._session.recorder:
            self._session.recorder.discard(self._session.current)
        self._session.current = None

    def take_back(self) -> None:
        """The latest step found no data."""
        self.discard_current()
        self._session.counter.retreat()
        if self._session.profiler:
            self._session.profiler.cancel_step()
        if (previous := self.previous) is not None and previous.held:
            previous.held = previous.ended = False
            self._session.current, self.previous = previous, None
        self.confirm()

    def plans_ahead(self, count: int) -> Iterator[Plan | None]:
        """Those of so many steps after this one."""
        at, time = self._session.counter.at, self._session.counter.time
        assert at is not None and time is not None
        time = time._replace(previous=time.now)
        for ahead in range(1, count + 1):
            yield self._session.planner.plan(
                StepId(at.step + ahead, at.mode, at.mode_step + ahead), time
            )

    def steps_until_due(self, limit: int) -> int:
        """How many of the steps after this one save nothing, up to `limit`."""
        return next((n for n, plan in enumerate(self.plans_ahead(limit)) if plan), limit)

    def skip(self, count: int) -> None:
        """Count steps that ran in one call with the current one, and saved nothing."""
        if count > 0:
            self.confirm()
            if self._session.current and self._session.recorder:
                self._session.recorder.end(self._session.current)
            self._session.current = None
            self._session.counter.skip(count)
