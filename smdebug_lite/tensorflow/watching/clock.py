"""Dividing a Keras job's time, as far as that can be seen from outside its step function."""

from __future__ import annotations

from time import perf_counter

from smdebug_lite.capture.flight.flight import BETWEEN_STEPS, Flight

# STEP is the step function, which holds the forward pass, the backward pass and the update.
DATA, STEP, INFERENCE, OTHER, RECORDER = range(5)
_NAMES = ("data", "unknown", "inference", "other", "other")


class Clock:
    """Always in one phase."""

    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self.start()
        self.rest()

    def start(self) -> None:
        """A `fit` begins. What came before it is no part of a step."""
        self._seconds, self._phase, self._since = [0.0] * 5, OTHER, perf_counter()

    def switch(self, phase: int, was: int | None = None) -> None:
        """Begin a phase. `was` corrects the one that ends."""
        now, flight = perf_counter(), self._flight
        self._seconds[self._phase if was is None else was] += now - self._since
        self._phase, self._since, flight.phase = phase, now, _NAMES[phase]
        flight.beats += 1

    def move(self, seconds: float, source: int, target: int) -> None:
        """Some time in a phase that has ended belongs to another."""
        seconds = min(seconds, self._seconds[source])
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def rest(self) -> None:
        """The job is in no loop of Keras."""
        self._flight.phase = BETWEEN_STEPS
        self._flight.beats += 1

    def take(self) -> list[float]:
        """The time in each phase that has ended since the last call."""
        seconds, self._seconds = self._seconds, [0.0] * 5
        return seconds
