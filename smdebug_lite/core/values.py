"""Settings as people type them, turned into checked values; and sizes as people read them.

Each converter takes the setting's name, for its error message, and accepts the value itself or a
string that holds it.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from smdebug_lite.core.patterns import finder
from smdebug_lite.exceptions import SMDebugValueError

_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_UNKNOWN_KEYS_NAMED = 20


def size_text(size: float) -> str:
    """Three digits, in the decimal unit that suits them."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


class JsonObject(dict[str, Any]):
    """An object of a config file, which remembers the pairs as written: a key may come twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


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


def _finite(value: Any) -> float:
    """The number; NaN, which lies in no range, for anything else."""
    try:
        number = math.nan if _is_bool(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def to_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number from `low` to `high`."""
    if not low <= (number := _finite(value)) <= high:
        bounds = f", {low:g} or more" if low > -math.inf else ""
        bounds = f" from {low:g} to {high:g}" if high < math.inf else bounds
        raise _wrong(name, f"a number{bounds}", value)
    return number


def to_float(name: str, value: Any, positive: bool = False) -> float:
    """A finite number that is at least 0, or above 0 if `positive`."""
    if positive and not _finite(value) > 0:
        raise _wrong(name, "a number above 0", value)
    return to_number(name, value, low=0)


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


def to_text(name: str, value: Any) -> str:
    """A path or a regex from a JSON file, where the `\\t` of `C:\\temp` silently becomes a tab."""
    if not isinstance(value, str) or not value.strip():
        raise _wrong(name, "text in double quotes", value)
    if odd := re.search(r"[\0-\x1f\ud800-\udc7f\udd00-\udfff]", value):
        raise SMDebugValueError(
            f"{name} {value!r:.80} holds the control character {odd[0]!r}. In JSON, write each "
            "backslash twice."
        )
    return value.strip()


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
            finder(pattern)
        except SMDebugValueError as error:
            raise SMDebugValueError(f"{name} {error}") from None
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise SMDebugValueError(
                f"{name} {pattern!r:.200} is not a regular expression: {error}. Write '.*' for "
                "any text, and a backslash before a bracket or other symbol meant literally."
            ) from None
    return patterns


def to_listed_patterns(name: str, value: Any) -> list[str]:
    """As `to_patterns`, where one string may list several, as in a config or a rule's parameter."""
    return to_patterns(name, split_patterns(value) if isinstance(value, str) else value)


def split_patterns(text: str) -> list[str]:
    """Split a config's regex list at its commas, except those inside (), [] or {}, or escaped."""
    patterns, current, depth = [], "", 0
    # A class may end with the text, which keeps the scan linear on a row of open brackets.
    for token in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", text, flags=re.DOTALL):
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
    """Return a JSON object's entries under their proper spelling, and warnings of ignored keys.

    Keys match in any letter case, and of two alike the later counts. Entries whose value is null
    are left out, as if not written.
    """
    if section is None:
        return {}, []
    if not isinstance(section, Mapping):
        raise _wrong(where, 'a JSON object, as in {"key": "value"}', section)
    proper = {key.lower(): key for key in known}
    entries: dict[str, Any] = {}
    unknown: dict[object, None] = {}
    repeated = {}
    for key, value in section.pairs if isinstance(section, JsonObject) else section.items():
        name = proper.get(str(key).strip().lower())
        if name is None:
            unknown[key] = None
        elif value is not None:
            if name in entries and repr(entries[name]) != repr(value):
                repeated[name] = f"{name} is given more than once in {where}. The last one counts."
            entries[name] = value
    warnings = [
        f"Unknown key {key!r:.80} in {where} is ignored.{closest(str(key), proper.values(), 1)}"
        for key in list(unknown)[:_UNKNOWN_KEYS_NAMED]
    ]
    if (more := len(unknown) - _UNKNOWN_KEYS_NAMED) > 0:
        warnings.append(f"{more:,} more unknown keys in {where} are ignored. Is it the right file?")
    return entries, [*warnings, *repeated.values()]
