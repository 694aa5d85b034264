"""Settings as people type them, turned into checked values.

Each converter takes the setting's name, for its error message, and accepts the value itself or a
string that holds it.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from smdebug_lite.exceptions import SMDebugValueError

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def closest(word: str, known: Iterable[str], limit: int = 3) -> str:
    """A sentence that names the known words most like `word`, led by a space; or nothing."""
    from difflib import get_close_matches  # Only errors need it, and readers import fast.

    by_folded = {name.lower(): name for name in known}
    folded = word.lower()
    matches = get_close_matches(folded, by_folded, limit) if len(word) <= 1000 else []
    matches = matches or sorted((name for name in by_folded if folded in name), key=len)[:limit]
    return f" Closest: {', '.join(repr(by_folded[name]) for name in matches)}." if matches else ""


def _wrong(name: str, wanted: str, value: object) -> SMDebugValueError:
    return SMDebugValueError(f"{name} must be {wanted}, not {value!r:.80}.")


def _is_bool(value: object) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # Python's or NumPy's.


def to_float(name: str, value: Any, positive: bool = False) -> float:
    """A finite number that is at least 0, or above 0 if `positive`."""
    wanted = "a number above 0" if positive else "a number, 0 or more"
    try:
        number = math.nan if _is_bool(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise _wrong(name, wanted, value) from None
    if not math.isfinite(number) or number < 0 or (positive and number == 0):
        raise _wrong(name, wanted, value)
    return number


def to_int(name: str, value: Any, minimum: int = 0) -> int:
    """A whole number that is at least `minimum`. 100.0 and "1e2" count as whole."""
    wanted = f"a whole number, {minimum} or more"
    try:
        exact = isinstance(value, numbers.Integral) or str(value).strip(" \t\r\n+").isdigit()
        number = int(value) if exact else float(value)
        if not _is_bool(value) and number == int(number) and number >= minimum:
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise _wrong(name, wanted, value)


def to_bool(name: str, value: Any) -> bool:
    """True or false, in any letter case."""
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise _wrong(name, "true or false", value) from None


def to_list(name: str, value: Any) -> list[Any]:
    """A list from a list, a comma-separated string, a lone number or None."""
    if value is None:
        return []
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return list(value)
    raise _wrong(name, "a list or a comma-separated string", value)


def to_patterns(name: str, value: Any) -> list[str]:
    """A list of valid regular expressions from one pattern, several or None."""
    items = [value] if isinstance(value, str | re.Pattern) else to_list(name, value)
    patterns = [item.pattern if isinstance(item, re.Pattern) else item for item in items]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise _wrong(name, "a regular expression or a list of them", value)
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise SMDebugValueError(
                f"{name} {pattern!r:.200} is not a regular expression: {error}. Write '.*' for "
                "any text, and a backslash before a bracket or other symbol meant literally."
            ) from None
    return patterns


def split_patterns(text: str) -> list[str]:
    """Split a config's regex list at its commas, except those inside (), [] or {}, or escaped."""
    patterns, current, depth = [], "", 0
    for token in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", text, flags=re.DOTALL):
        if token == "," and depth == 0:
            patterns.append(current)
            current = ""
            continue
        depth = max(0, depth + (token in ("(", "{")) - (token in (")", "}")))
        current += token
    return [pattern.strip() for pattern in (*patterns, current) if pattern.strip()]


def known_keys(
    where: str, section: object, known: Iterable[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return a JSON object's entries under their proper spelling, and a warning per unknown key.

    Keys match in any letter case. Entries whose value is null are left out, as if not written.
    """
    if section is None:
        return {}, []
    if not isinstance(section, Mapping):
        raise _wrong(where, 'a JSON object, as in {"key": "value"}', section)
    proper = {key.lower(): key for key in known}
    entries, warnings = {}, []
    for key, value in section.items():
        name = proper.get(str(key).strip().lower())
        if name is None:
            hint = closest(str(key), proper.values(), limit=1)
            warnings.append(f"Unknown key {key!r:.80} in {where} is ignored.{hint}")
        elif value is not None:
            entries[name] = value
    return entries, warnings
