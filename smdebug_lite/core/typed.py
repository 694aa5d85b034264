"""A dataclass from a JSON object that anyone may have written, checked against its annotations."""

from __future__ import annotations

from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")

_hints = cache(get_type_hints)


def from_fields(kind: type[Record], content: Any) -> Record:
    """Raises TypeError for a field that is missing or of another type. Ignores unknown ones."""
    if not isinstance(content, dict):
        raise TypeError("it is no JSON object")
    hints = _hints(kind)  # type: ignore[arg-type]
    known = {name: value for name, value in content.items() if name in hints}
    for name, value in known.items():
        if not _fits(value, hints[name]):
            raise TypeError(f"{name} cannot be {value!r:.40}")
    return kind(**known)


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, choice) for choice in inner)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return type(value) is origin and all(_fits(item, inner[-1]) for item in items)
    if type(value) is int and hint in (int, float):
        return abs(value) < 1 << 62  # It will meet NumPy's integers.
    return hint is Any or type(value) is hint
