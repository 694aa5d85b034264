"""Checks of the config classes' arguments."""

from __future__ import annotations

import math

from smdebug_lite.exceptions import SMDebugValueError


class InvalidConfig(SMDebugValueError, AssertionError):
    """A wrong argument. It is an AssertionError too, because that is what the SDK raises."""


def require(holds: object, name: str, wanted: str, value: object) -> None:
    """Raise unless `holds`."""
    if not holds:
        raise InvalidConfig(f"{name} must be {wanted}, not {value!r:.80}.")


def require_int(name: str, value: object, minimum: int) -> None:
    """An int, `minimum` or more."""
    require(isinstance(value, int) and value >= minimum, name, f"an int, {minimum} or more", value)


def require_positive(name: str, value: object) -> None:
    """A finite number above 0."""
    require(
        isinstance(value, int | float) and 0 < value < math.inf, name, "a number above 0", value
    )
