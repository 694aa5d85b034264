"""Classes to and from JSON: settings that compare by value, and records from anyone."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from smdebug_lite.exceptions import SMDebugValueError

Record = TypeVar("Record")

_hints = cache(get_type_hints)


class JsonValue(ABC):
    """A setting that is fully described by its JSON form."""

    @abstractmethod
    def to_json_dict(self) -> dict[str, Any]:
        """The setting as plain data, as the collections file holds it."""

    @classmethod
    @abstractmethod
    def from_dict(cls, params: Any) -> Any:
        """The inverse of `to_json_dict`."""

    def to_json(self) -> str:
        """The setting as JSON text."""
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_json(cls, json_str: str | bytes) -> Any:
        """The inverse of `to_json`."""
        try:
            return cls.from_dict(json.loads(json_str))
        except SMDebugValueError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise SMDebugValueError(
                f"This is not the JSON of a {cls.__name__} ({type(error).__name__}: {error})."
            ) from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, JsonValue):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.to_json()}>"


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
