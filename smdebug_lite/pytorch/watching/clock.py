"""Timing a step's phases on a GPU, by an event beside each of the clock's marks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from smdebug_lite.capture.flight.clock import MAX_ITEMS, Clock
from smdebug_lite.pytorch.device import Mark, is_capturing


class DeviceTimer:
    """Stands between a clock and its marks while `device` is set.

    A step is timed by the host unless each of its marks has an event on one device.
    """

    def __init__(self, clock: Clock) -> None:
        self.device: torch.device | None = None
        self._clock = clock
        self._events: list[Mark | None] = []

    def use(self, device: torch.device | None) -> None:
        """Time this one from now on; or the host."""
        if device != self.device:
            count = min(len(self._clock.marks), MAX_ITEMS) // 3
            self.device, self._events = device, [Mark(device, timed=True)] * count if device else []
            self._clock.note = self._clock.marks.extend if device is None else self._note

    def take(self) -> list[Mark | None]:
        """Those of the marks that the clock has just given out."""
        events, self._events = self._events, self._events[-1:]
        return events

    def _note(self, mark: tuple[int, float, str | None]) -> None:
        events, where = self._events, self.device
        self._clock.marks.extend(mark)
        if 3 * len(events) < MAX_ITEMS:
            events.append(None if where is None or is_capturing() else Mark(where, timed=True))
        else:  # The clock folds its marks, so the two no longer match.
            events[-1] = None


def device_times(events: Sequence[Mark | None], marks: Sequence[object]) -> list[float] | None:
    """The seconds at which the device passed each mark, from the first. Waits for them."""
    recorded = [event for event in events if event is not None]
    is_whole = len(recorded) == len(events) == len(marks) // 3
    if not is_whole or len({event.where for event in recorded}) != 1:
        return None
    stretches = itertools.starmap(Mark.seconds_to, itertools.pairwise(recorded))
    return list(itertools.accumulate(stretches, initial=0.0))
