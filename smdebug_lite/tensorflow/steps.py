"""Steps that may turn out not to happen.

Keras announces a batch before it knows that the data has one left. Such a step is taken back. The
step before it is then the epoch's last and must take the epoch's logs, so it is kept from readers
until its successor has run.
"""

from __future__ import annotations

from collections.abc import Iterator

from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.faults import guarded_for_user
from smdebug_lite.core.records import StepId
from smdebug_lite.tensorflow.collection import Collection
from smdebug_lite.tensorflow.models import ModelHook


class TentativeSteps(ModelHook):
    """Begins steps, confirms them, takes them back, and counts those that ran unseen."""

    @guarded_for_user
    def flush(self) -> None:
        self._confirm_step()
        super().flush()

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self._data_may_end = True
        self._previous: OpenStep | None = None
        self._published: StepId | None = None
        super()._start(resume, max_buffer_bytes)

    def _begin_tentative_step(self, hold_previous: bool) -> None:
        if self._requests != Collection.requests:
            self._prepare_collections()
        if self._previous is not None:
            self._confirm_step()
        if (previous := self._current) is not None:
            self._previous, previous.held = previous, hold_previous
        self._begin_step()

    def _confirm_step(self) -> None:
        previous, self._previous = self._previous, None
        if previous is not None:
            self._published = previous.at
            if previous.held and self._recorder:
                previous.held = False
                self._recorder.publish_ready()

    def _finish_step(self) -> None:
        if self._previous is not None:
            self._confirm_step()
        if self._profiler:
            self._profiler.end_step()

    def _discard_current(self) -> None:
        if self._current and self._recorder:
            self._recorder.discard(self._current)
        self._current = None

    def _take_step_back(self) -> None:
        self._discard_current()
        self._counter.retreat()
        if self._profiler:
            self._profiler.cancel_step()
        if (previous := self._previous) is not None and previous.held:
            previous.held = previous.ended = False
            self._current, self._previous = previous, None
        self._confirm_step()

    def _open_current(self) -> OpenStep | None:
        # A published step never changes.
        published = self._published is not None and self._published == self._counter.at
        return None if published and self._current is None else super()._open_current()

    def _plans_ahead(self, count: int) -> Iterator[Plan | None]:
        """Those of so many steps after this one."""
        at, time = self._counter.at, self._counter.time
        assert at is not None and time is not None
        time = time._replace(previous=time.now)
        for ahead in range(1, count + 1):
            yield self._planner.plan(StepId(at.step + ahead, at.mode, at.mode_step + ahead), time)

    def _steps_until_due(self, limit: int) -> int:
        """How many of the steps after this one save nothing, up to `limit`."""
        return next((n for n, plan in enumerate(self._plans_ahead(limit)) if plan), limit)

    def _skip_steps(self, count: int) -> None:
        """Count steps that ran in one call with the current one, and saved nothing."""
        if count > 0:
            self._confirm_step()
            if self._current and self._recorder:
                self._recorder.end(self._current)
            self._current = None
            self._counter.skip(count)
