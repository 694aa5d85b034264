"""The units in which readers take a time."""

from __future__ import annotations

from enum import Enum

from smdebug_lite.exceptions import SMDebugTypeError

__all__ = ["TimeUnits"]


class TimeUnits(Enum):
    """The unit of a time since the Unix epoch."""

    SECONDS = 1
    MILLISECONDS = 2
    MICROSECONDS = 3
    NANOSECONDS = 4


def to_microseconds(time: float, unit: TimeUnits) -> float:
    """`time`, given in `unit`, in microseconds."""
    if not isinstance(unit, TimeUnits):
        raise SMDebugTypeError(f"unit must be one of TimeUnits, such as SECONDS, not {unit!r}.")
    if unit is TimeUnits.NANOSECONDS:
        return time / 1000
    return time * 1000.0 ** (TimeUnits.MICROSECONDS.value - unit.value)
