"""A built-in rule's parameters: declared on its class, and converted from the text they come as."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from smdebug_lite.core.modes import as_mode
from smdebug_lite.core.values import to_bool, to_int, to_list, to_listed_patterns, to_number


class Parameter(NamedTuple):
    """`convert` takes the parameter's name and a value, be it text or not."""

    default: Any
    about: str
    convert: Callable[[str, Any], Any]


# These are typed as what a rule finds in the attribute once it is made, as `dataclasses.field` is.


def number(default: float | None, about: str, low: float = 0, high: float = math.inf) -> Any:
    """A finite number from `low` to `high`."""
    return Parameter(default, about, lambda name, value: to_number(name, value, low, high))


def percent(default: float, about: str) -> Any:
    """A number from 0 to 100."""
    return number(default, about, high=100)


def numbers(default: str, about: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A list of numbers."""

    def convert(name: str, value: Any) -> list[float]:
        return [to_number(name, item, low, high) for item in to_list(name, value)]

    return Parameter(default, about, convert)


def count(default: int | None, about: str, low: int = 1) -> Any:
    """A whole number, `low` or more."""
    return Parameter(default, about, lambda name, value: to_int(name, value, low))


def flag(default: bool, about: str) -> Any:
    """True or false."""
    return Parameter(default, about, to_bool)


def text(default: str | None, about: str) -> Any:
    """Any text."""
    return Parameter(default, about, lambda name, value: str(value))


def names(default: str | None, about: str) -> Any:
    """A list of names or paths."""

    def convert(name: str, value: Any) -> list[str]:
        listed = [value] if hasattr(value, "__fspath__") else to_list(name, value)
        return [str(item) for item in listed]

    return Parameter(default, about, convert)


def patterns(default: str | None, about: str) -> Any:
    """A list of regular expressions."""
    return Parameter(default, about, to_listed_patterns)


def mode_name(default: str | None, about: str) -> Any:
    """A mode, also as smdebug prints it: "ModeKeys.TRAIN"."""

    def convert(name: str, value: Any) -> Any:
        return as_mode(value.rpartition(".")[2] if isinstance(value, str) else value)

    return Parameter(default, about, convert)
