"""Numbers and times, for people."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from smdebug_lite.core.sizes import size_text


def number(value: float) -> str:
    """Four digits."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


def seconds(value: float) -> str:
    """A duration, in the unit that suits it."""
    if abs(value) >= 3600:
        return f"{value // 3600:,.0f} h {value % 3600 // 60:.0f} min"
    if abs(value) >= 120:
        return f"{value // 60:.0f} min {value % 60 // 1:.0f} s"
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if abs(value) >= 0.9995 * size or not value:
            return f"{value / size:.3g} {unit}"
    return f"{value * 1e6:.3g} µs"


def percent(value: float) -> str:
    """A number out of 100."""
    return f"{value:.0f}%" if abs(value) >= 9.95 or not value else f"{value:.1f}%"


def moment(time_s: float) -> str:
    """A Unix time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(time_s))
    except (OverflowError, OSError, ValueError):
        return "unknown"


UNITS: dict[str, Callable[[Any], str]] = {
    "text": str,
    "name": str,
    "number": number,
    "count": lambda value: f"{value:,.0f}",
    "seconds": seconds,
    "bytes": size_text,
    "rate": lambda value: f"{size_text(value)}/s",
    "percent": percent,
    "share": lambda value: percent(100 * value),
    "bar": lambda value: percent(100 * value),
    "moment": moment,
}


def shown(value: Any, unit: str = "number") -> str:
    """A value in one of `UNITS`."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, str):
        return value
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    return UNITS[unit](value)
