"""The JSON round trip and the comparison by value that settings classes share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any

from smdebug_lite.exceptions import SMDebugValueError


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
