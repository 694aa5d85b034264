"""Dividing the job's time into phases: by the host's clock or, on a GPU, by events read late."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import torch

from smdebug_lite.capture.flight.flight import BETWEEN_STEPS, Flight
from smdebug_lite.core.clock import EPOCH_OFFSET_NS

# The first eight are in the order of the vitals' columns. GAP is the time after a backward pass or
# an update: a wait for data if a model's call ends it, and else OTHER.
DATA, FORWARD, BACKWARD, OPTIMIZER, INFERENCE, OTHER, RECORDER, COMMUNICATION, GAP = range(9)
_OWN_PHASES = ("data", "forward", "backward", "optimizer", "inference", "other", "other")
_NAMES = (*_OWN_PHASES, "communication", BETWEEN_STEPS)

# Past this many events in a step, as in a long evaluation, the host's clock is used.
_MAX_EVENTS = 2000


@dataclass(slots=True)
class Times:
    """The phases of a stretch of the job."""

    host_ns: list[int] = field(default_factory=([0] * 8).copy)
    loader_ns: int = 0
    # Each phase with the events at its start and end.
    events: list[tuple[int, Any, Any]] = field(default_factory=list)

    def add(self, later: Times) -> None:
        """Take in the stretch that follows."""
        self.host_ns = [a + b for a, b in zip(self.host_ns, later.host_ns, strict=True)]
        self.loader_ns += later.loader_ns
        self.events += later.events

    def is_ready(self) -> bool:
        """Whether `seconds` would return at once."""
        return not self.events or self.events[-1][2].query()

    def seconds(self) -> list[float]:
        """The time in each phase."""
        seconds = [ns * 1e-9 for ns in self.host_ns]
        if 0 < len(self.events) < _MAX_EVENTS:
            seconds = [0.0] * 8
            for phase, start, end in self.events:
                start.synchronize()  # They may lie in different streams.
                end.synchronize()
                seconds[phase] += max(0.0, start.elapsed_time(end)) / 1e3
        if self.loader_ns:  # Then the wait for data is known, and the rest of a gap is not that.
            idle = seconds[DATA] + seconds[OTHER]
            seconds[DATA] = min(self.loader_ns / 1e9, idle)
            seconds[OTHER] = idle - seconds[DATA]
        return seconds


class PhaseClock:
    """Each of our callbacks runs between `pause` and `resume`, and so times itself."""

    def __init__(self, flight: Flight) -> None:
        self.phase = GAP
        self.device: torch.device | None = None  # Set to a GPU, to time that.
        self.times = Times()
        self._flight = flight
        self._since = self._waited_ns = 0
        self._wait = BETWEEN_STEPS, 0  # The phase that a wait interrupts, and its start.
        self._event: Any = None

    def pause(self, for_call: bool = False) -> tuple[int, int]:
        """End the job's current phase, and return its start and end in microseconds."""
        now, since = perf_counter_ns(), self._since
        phase = (DATA if for_call else OTHER) if self.phase == GAP else self.phase
        if since:
            self.times.host_ns[phase] += now - since - self._waited_ns
        self._waited_ns = 0
        if self.device is not None:
            self._mark(phase)
        self.phase, self._since = RECORDER, now
        return (since + EPOCH_OFFSET_NS) // 1000, (now + EPOCH_OFFSET_NS) // 1000

    def resume(self, phase: int, within_step: bool = False) -> None:
        """Let the job go on in this phase."""
        if self.device is not None:
            self._mark(RECORDER)
        now, flight = perf_counter_ns(), self._flight
        self.times.host_ns[RECORDER] += now - self._since
        self.phase, self._since = phase, now
        flight.phase = _NAMES[OTHER if phase == GAP and within_step else phase]
        flight.beats += 1

    def loader_begins(self) -> tuple[str, int]:
        """The job asks a DataLoader for a batch. Gives what `loader_ends` takes."""
        flight = self._flight
        before, flight.phase = flight.phase, _NAMES[DATA]
        flight.beats += 1
        now = perf_counter_ns()
        self._since = self._since or now
        return before, now

    def loader_ends(self, before: str, start_ns: int) -> None:
        """The batch has come."""
        self.times.loader_ns += perf_counter_ns() - start_ns
        self._flight.phase = before
        self._flight.beats += 1

    def wait_begins(self) -> None:
        """The job starts to wait for other ranks."""
        if self.device is not None:
            self._mark(OTHER if self.phase == GAP else self.phase)
        self._wait = self._flight.phase, perf_counter_ns()
        self._flight.phase = _NAMES[COMMUNICATION]
        self._flight.beats += 1

    def wait_ends(self, failed: bool) -> None:
        """If the collective has failed, the crash that follows is filed under communication."""
        if self.device is not None:
            self._mark(COMMUNICATION)
        before, start_ns = self._wait
        if self._since:
            waited_ns = perf_counter_ns() - start_ns
            self._waited_ns += waited_ns
            self.times.host_ns[COMMUNICATION] += waited_ns
        if not failed:
            self._flight.phase = before
        self._flight.beats += 1

    def take(self) -> Times:
        """The phases since the last call."""
        times, self.times = self.times, Times()
        return times

    def _mark(self, phase: int) -> None:
        start, self._event = self._event, None
        if len(self.times.events) < _MAX_EVENTS and not torch.cuda.is_current_stream_capturing():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(self.device))
            if start is not None and start.device == self._event.device:
                self.times.events.append((phase, start, self._event))
