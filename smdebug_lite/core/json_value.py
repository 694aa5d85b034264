"""The JSON round trip and the comparison by value that settings classes share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any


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
    def from_json(cls, json_str: str) -> Any:
        """The inverse of `to_json`."""
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, JsonValue):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.to_json()}>"
