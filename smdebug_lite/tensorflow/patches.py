"""Putting our function in place of an object's method, for a while."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound="Patches")

_ABSENT = object()


@dataclass(eq=False, slots=True)
class _Patch:
    attributes: dict[str, Any]
    before: Any


# The patches of each attribute, oldest first. Two hooks or replicas remove theirs in any order.
_stacks: dict[tuple[int, str], list[_Patch]] = {}


class Patches:
    """Changes single objects, never a class, and unseen by Keras' tracking of attributes."""

    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], _Patch] = {}

    def has(self, owner: Any, name: str) -> bool:
        """Whether this attribute is patched."""
        return (id(vars(owner)), name) in self._patches

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give `owner` this attribute until `remove`."""
        attributes = vars(owner)
        if (key := (id(attributes), name)) not in self._patches:
            patch = self._patches[key] = _Patch(attributes, attributes.get(name, _ABSENT))
            _stacks.setdefault(key, []).append(patch)
        attributes[name] = value

    def remove(self) -> None:
        """Leave every object as it was, or have a later patch of it do so."""
        while self._patches:
            key, patch = self._patches.popitem()
            stack = _stacks[key]
            if patch is not stack[-1]:
                stack[stack.index(patch) + 1].before = patch.before
            elif patch.before is _ABSENT:
                patch.attributes.pop(key[1], None)
            else:
                patch.attributes[key[1]] = patch.before
            stack.remove(patch)
            if not stack:
                del _stacks[key]

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
