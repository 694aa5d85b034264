"""Counting steps, globally and per mode."""

from __future__ import annotations

from time import perf_counter

from smdebug_lite.core import changes
from smdebug_lite.core.clock import unix_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.save_config import StepTime
from smdebug_lite.storage.attempts import Attempt

# Quicker than their usual forms, which run Python of their own.
_GLOBAL, _make = ModeKeys.GLOBAL, tuple.__new__


class StepCounter:
    """Keeps its counts in an Attempt, so that a resumed job can go on from them.

    `at` is the latest step, and `began` its reading of `perf_counter`.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.at: StepId | None = None
        self.began = 0.0
        self.attempt = attempt
        self._first = 0.0
        self._began_by_mode: dict[str, float | None] = {}
        # The step before, when that began, and when the one before in the same mode did.
        self._before: tuple[StepId | None, float, float | None] = None, 0.0, None

    @property
    def time_us(self) -> int:
        """When the latest step began; before the first, now."""
        return unix_us(self.began if self.at else perf_counter())

    @property
    def time(self) -> StepTime | None:
        """What a schedule needs to know of the latest step."""
        if self.at is None:
            return None
        now, previous, first = self.began, self._before[2], self._first
        earlier = None if previous is None else unix_us(previous) / 1e6
        return StepTime(unix_us(now) / 1e6, earlier, unix_us(first) / 1e6)

    def upcoming(self, mode: ModeKeys) -> StepId:
        """The step that would begin next in this mode."""
        step = self.attempt.next_step
        mode_step = step if mode is _GLOBAL else self.attempt.next_mode_steps.get(mode._name_, 0)
        return StepId(step, mode, mode_step)

    def advance(self, mode: ModeKeys) -> StepId:
        """Begin the next step."""
        attempt, name, by_mode = self.attempt, mode._name_, self._began_by_mode
        step, mode_steps = attempt.next_step, attempt.next_mode_steps
        mode_step = step if mode is _GLOBAL else mode_steps.get(name, 0)
        self._before = self.at, self.began, by_mode.get(name)
        self.began = by_mode[name] = perf_counter()
        if self.at is None:
            self._first = self.began
        at = self.at = _make(StepId, (step, mode, mode_step))
        attempt.next_step, mode_steps[name] = step + 1, mode_step + 1
        return at

    def renumber(self, mode: ModeKeys, mode_step: int) -> None:
        """Give the mode's next step this number. Global steps go on as before."""
        if self.attempt.next_mode_steps.get(mode._name_) != mode_step:
            self.attempt.next_mode_steps[mode._name_] = mode_step
            changes.note()

    def skip(self, count: int) -> None:
        """Count steps that ran in one call with the latest, and are taken to share its time."""
        if at := self.at:
            self.at = StepId(at.step + count, at.mode, at.mode_step + count)
            self.attempt.next_step += count
            self.attempt.next_mode_steps[at.mode._name_] += count

    def retreat(self) -> None:
        """Take back the latest `advance`, for a step that found no data."""
        if at := self.at:
            self.attempt.next_step = at.step
            self.attempt.next_mode_steps[at.mode._name_] = at.mode_step
            self.at, self.began, self._began_by_mode[at.mode._name_] = self._before
            changes.note()

    def last_mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode that has had one; for GLOBAL, the latest of all."""
        last = {ModeKeys[name]: step - 1 for name, step in self.attempt.next_mode_steps.items()}
        return last | {ModeKeys.GLOBAL: self.attempt.next_step - 1}
