"""When something is worth capturing. These only arm a capture; the diagnosis judges for itself."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

_WARM_UP = 20
_FIRST_COOL_DOWN = 100
_SLOW_STEPS = 5
_SETTLED, _WEIGHT = 60, 0.05


class CoolDown:
    """Lets an event through, and then none for a number of steps that doubles each time."""

    def __init__(self) -> None:
        self._until, self._steps = 0, _FIRST_COOL_DOWN

    def is_on(self, step: int) -> bool:
        """Whether an event at this step would be held back."""
        return step < self._until

    def allows(self, step: int) -> bool:
        """Whether an event at this step goes through, which begins the next cool-down."""
        if self.is_on(step):
            return False
        self._until, self._steps = step + self._steps, 2 * self._steps
        return True


class Spikes:
    """Values that are `factor` times the recent level, and far outside their recent spread."""

    def __init__(self, factor: float) -> None:
        self.level = 0.0
        self._factor = factor
        self._spread = self._peak = 0.0
        self._seen = 0

    def limit(self) -> float:
        """What the next value must exceed to be a spike."""
        least = max(self.level + 10 * self._spread, self._factor * abs(self.level), self._peak)
        return least if self._seen >= _WARM_UP // 2 and least > 0 else math.inf

    def is_spike(self, value: float) -> bool:
        """Take in the next value."""
        if not math.isfinite(value):
            return False
        distance = value - self.level
        spike = (
            self._seen >= _WARM_UP
            and distance > 10 * self._spread
            and value > self._factor * abs(self.level)
            # Near zero, a converged job's noise is many times its level.
            and value > self._peak
        )
        self._seen += 1
        if not spike:
            weight = 0.05 if self._seen > 20 else 1 / self._seen
            self._spread += weight * (abs(distance) * (self._seen > 1) - self._spread)
            self.level += weight * distance
        faded = self._peak * 0.995
        self._peak = value if value > faded else faded
        return spike


class Slowdown:
    """Several steps in a row that each take three times the usual, and 10 ms more."""

    def __init__(self) -> None:
        self.usual = 0.0
        self.seen = 0
        self._slow = self._first_step = 0

    def beginnings(
        self, steps: np.ndarray, times: np.ndarray
    ) -> Iterator[tuple[int, float, float]]:
        """Take in the next steps. Gives the first step of each slowdown, its pace and the usual."""
        if self.seen > _SETTLED and not self._slow and len(times) and times.max() <= self._limit():
            self.seen += len(times)
            self.usual += (1 - (1 - _WEIGHT) ** len(times)) * (times.mean().item() - self.usual)
            return
        for step, seconds in zip(steps.tolist(), times.tolist(), strict=True):
            self.seen += 1
            slow = self.seen > _WARM_UP and seconds > self._limit()
            self._slow = self._slow + 1 if slow else 0
            if self._slow == 1:
                self._first_step = int(step)
            if not slow or self._slow > _SLOW_STEPS:  # A lasting pace becomes the usual one.
                weight = _WEIGHT if self.seen > _SETTLED else min(1.0, 3 / self.seen)
                self.usual += weight * (seconds - self.usual)
            if self._slow == _SLOW_STEPS:
                yield self._first_step, seconds, self.usual

    def _limit(self) -> float:
        return max(self.usual + 0.01, 3 * self.usual)
