"""Putting our function in place of an object's method, for a while."""

from __future__ import annotations

from typing import Any, TypeVar

Kind = TypeVar("Kind", bound="Patches")

_ABSENT = object()


class Patches:
    """Changes single objects, never a class, and unseen by Keras' tracking of attributes."""

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def has(self, owner: Any, name: str) -> bool:
        """Whether this attribute is patched."""
        return (id(owner), name) in self._before

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give `owner` this attribute until `remove`."""
        attributes = vars(owner)
        self._before.setdefault((id(owner), name), (attributes, attributes.get(name, _ABSENT)))
        attributes[name] = value

    def remove(self) -> None:
        """Leave every object as it was."""
        while self._before:
            (_, name), (attributes, before) = self._before.popitem()
            if before is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = before

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
