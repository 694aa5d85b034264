"""Dividing the job's time into phases: by the host's clock or, on a GPU, by events read late."""

from __future__ import annotations

from time import perf_counter

import torch

from smdebug_lite.capture.flight.flight import BETWEEN_STEPS, Flight
from smdebug_lite.core.clock import EPOCH_OFFSET_NS
from smdebug_lite.profiler.session import Profiler
from smdebug_lite.pytorch.device import Mark, is_capturing

# In the order of the vitals' columns.
DATA, FORWARD, BACKWARD, OPTIMIZER, INFERENCE, OTHER, RECORDER, COMMUNICATION = range(8)
# The time after an update, and after a backward pass: DATA if a model's call ends it, else OTHER.
GAP, GAP_IN_STEP = 8, 9
_OWN_PHASES = ("data", "forward", "backward", "optimizer", "inference", "other", "other")
_NAMES = (*_OWN_PHASES, "communication", BETWEEN_STEPS, "other")
_EPOCH_OFFSET_US = EPOCH_OFFSET_NS / 1000

# Past this many events in a step, as in a long evaluation, the host's clock is used.
_MAX_EVENTS = 2000


class Times:
    """The phases of a stretch of the job, in seconds."""

    __slots__ = ("aside", "events", "host", "loader")

    def __init__(self) -> None:
        self.host = [0.0] * 8
        self.loader = self.aside = 0.0
        # Each phase with the events at its start and end.
        self.events: list[tuple[int, Mark, Mark]] = []

    def add(self, later: Times) -> None:
        """Take in the stretch that follows."""
        self.host = [a + b for a, b in zip(self.host, later.host, strict=True)]
        self.loader += later.loader
        self.aside += later.aside
        self.events += later.events

    def is_ready(self) -> bool:
        """Whether `seconds` would return at once."""
        return not self.events or self.events[-1][2].is_passed()

    def seconds(self) -> list[float]:
        """The time in each phase."""
        seconds = self.host[:]
        if self.events and len(self.events) < _MAX_EVENTS:
            seconds = [0.0] * 8
            for phase, start, end in self.events:
                seconds[phase] += start.seconds_to(end)
            for gap in (DATA, OTHER):  # Which is where models are registered.
                moved = min(seconds[gap], max(0.0, self.aside - seconds[RECORDER]))
                seconds[gap], seconds[RECORDER] = seconds[gap] - moved, seconds[RECORDER] + moved
        if self.loader:  # Then the wait for data is known, and the rest of a gap is not that.
            idle = seconds[DATA] + seconds[OTHER]
            seconds[DATA] = min(self.loader, idle)
            seconds[OTHER] = idle - seconds[DATA]
        return seconds


class PhaseClock:
    """Each of our callbacks runs between `pause` and `resume`, and so times itself."""

    def __init__(self, flight: Flight, profiler: Profiler | None) -> None:
        self.phase = GAP
        self.device: torch.device | None = None  # Set to a GPU, to time that.
        self.times = Times()
        self._flight, self._profiler = flight, profiler
        self._resumed_at = self._counted_to = 0.0
        self._wait = BETWEEN_STEPS, 0.0  # The phase that a wait interrupts, and its start.
        self._event: Mark | None = None

    def pause(self, gap_was: int = OTHER) -> None:
        """End the job's current phase."""
        now, phase = perf_counter(), self.phase
        if phase >= GAP:
            phase = gap_was
        if self._counted_to:
            self.times.host[phase] += now - self._counted_to
        if self.device is not None:
            self._mark(phase)
        self.phase, self._counted_to = RECORDER, now

    def add_span(self, phase: str, name: str) -> None:
        """Put the phase that `pause` has just ended on the timeline."""
        if self._profiler:
            start_us = int(self._resumed_at * 1e6 + _EPOCH_OFFSET_US)
            end_us = int(self._counted_to * 1e6 + _EPOCH_OFFSET_US)
            self._profiler.add_span(phase, name, start_us, end_us)

    def resume(self, phase: int) -> None:
        """Let the job go on in this phase."""
        if self.device is not None:
            self._mark(RECORDER)
        flight = self._flight
        self.phase, flight.phase = phase, _NAMES[phase]
        flight.beats += 1
        now = perf_counter()
        self.times.host[RECORDER] += now - self._counted_to
        self._resumed_at = self._counted_to = now

    def charge_recorder(self, seconds: float) -> None:
        """So much of the forward phase was the work of our own hooks."""
        host = self.times.host
        moved = min(host[FORWARD], seconds)
        host[FORWARD], host[RECORDER] = host[FORWARD] - moved, host[RECORDER] + moved

    def set_aside(self, seconds: float) -> None:
        """So much of the running phase was our own work, done outside any pause."""
        if self._counted_to:
            self._counted_to += seconds
            self.times.host[RECORDER] += seconds
            self.times.aside += seconds

    def loader_begins(self) -> tuple[str, float]:
        """The job asks a DataLoader for a batch. Gives what `loader_ends` takes."""
        flight = self._flight
        before, flight.phase = flight.phase, _NAMES[DATA]
        flight.beats += 1
        now = perf_counter()
        self._counted_to = self._counted_to or now
        return before, now

    def loader_ends(self, before: str, start: float) -> None:
        """The batch has come."""
        self.times.loader += perf_counter() - start
        self._flight.phase = before
        self._flight.beats += 1

    def wait_begins(self) -> None:
        """The job starts to wait for other ranks."""
        if self.device is not None:
            self._mark(OTHER if self.phase >= GAP else self.phase)
        self._wait = self._flight.phase, perf_counter()
        self._flight.phase = _NAMES[COMMUNICATION]
        self._flight.beats += 1

    def wait_ends(self, failed: bool) -> None:
        """If the collective has failed, the crash that follows is filed under communication."""
        if self.device is not None:
            self._mark(COMMUNICATION)
        before, start = self._wait
        if self._counted_to:
            waited = perf_counter() - start
            self._counted_to += waited  # Which takes it out of the phase around it.
            self.times.host[COMMUNICATION] += waited
        if not failed:
            self._flight.phase = before
        self._flight.beats += 1

    def take(self) -> Times:
        """The phases since the last call."""
        times, self.times = self.times, Times()
        return times

    def _mark(self, phase: int) -> None:
        start, self._event = self._event, None
        if self.device is not None and len(self.times.events) < _MAX_EVENTS and not is_capturing():
            self._event = Mark(self.device, timed=True)
            if start is not None and start.where == self.device:
                self.times.events.append((phase, start, self._event))
