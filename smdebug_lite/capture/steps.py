"""Counting steps, globally and per mode."""

from __future__ import annotations

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.save_config import StepTime
from smdebug_lite.storage.attempts import Attempt

# Quicker than their usual forms, which run Python of their own.
_GLOBAL, _make = ModeKeys.GLOBAL, tuple.__new__


class StepCounter:
    """Keeps its counts in an Attempt, so that a resumed job can go on from them."""

    def __init__(self, attempt: Attempt) -> None:
        self.at: StepId | None = None
        self.time: StepTime | None = None
        self.time_us = 0
        self.attempt_number = attempt.number
        self._attempt = attempt
        self._began: dict[str, float | None] = {}
        self._before: tuple[StepId | None, StepTime | None, int] = (None, None, 0)

    def upcoming(self, mode: ModeKeys) -> StepId:
        """The step that would begin next in this mode."""
        step = self._attempt.next_step
        mode_step = step if mode is _GLOBAL else self._attempt.next_mode_steps.get(mode._name_, 0)
        return _make(StepId, (step, mode, mode_step))

    def advance(self, mode: ModeKeys) -> StepId:
        """Begin the next step."""
        self._before = self.at, self.time, self.time_us
        at = self.at = self.upcoming(mode)
        step, _, mode_step = at
        name, attempt = mode._name_, self._attempt
        attempt.next_step, attempt.next_mode_steps[name] = step + 1, mode_step + 1
        self.time_us = now_us()
        now = self.time_us / 1e6
        first = self.time.first if self.time else now
        self.time = _make(StepTime, (now, self._began.get(name), first))
        self._began[name] = now
        return at

    def renumber(self, mode: ModeKeys, mode_step: int) -> None:
        """Give the mode's next step this number. Global steps go on as before."""
        self._attempt.next_mode_steps[mode._name_] = mode_step

    def skip(self, count: int) -> None:
        """Count steps that ran in one call with the latest, and are taken to share its time."""
        if at := self.at:
            self.at = StepId(at.step + count, at.mode, at.mode_step + count)
            self._attempt.next_step += count
            self._attempt.next_mode_steps[at.mode._name_] += count

    def retreat(self) -> None:
        """Take back the latest `advance`, for a step that found no data."""
        if self.at and self.time:
            name = self.at.mode._name_
            self._attempt.next_step = self.at.step
            self._attempt.next_mode_steps[name] = self.at.mode_step
            self._began[name] = self.time.previous
            self.at, self.time, self.time_us = self._before

    def last_mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode that has had one; for GLOBAL, the latest of all."""
        last = {ModeKeys[name]: step - 1 for name, step in self._attempt.next_mode_steps.items()}
        return last | {ModeKeys.GLOBAL: self._attempt.next_step - 1}
