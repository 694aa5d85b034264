"""The one registry of what we have put in place of a framework's own attributes.

Any number of patches may share an attribute, and they are undone in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

# An owner, a name, and what makes the wrapper.
Target = tuple[Any, str, Callable[[Any], Any]]
Kind = TypeVar("Kind", bound="Patches")

# The patches of each attribute, oldest first.
_stacks: dict[tuple[int, str], list[Patch]] = {}


class Patch:
    """Puts `wrap(original)` in place of a class's, a module's or an object's attribute.

    An object is changed in its `__dict__`, which Keras' tracking of attributes does not notice.
    """

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._is_shared = isinstance(owner, type | ModuleType)
        self._apply()
        _stacks.setdefault((id(owner), name), []).append(self)

    def undo(self) -> bool:
        """Take the wrapper out. False if it has to stay, in a stranger's wrapper of a function."""
        key, owner, name = (id(self._owner), self._name), self._owner, self._name
        stack = _stacks.get(key, [])
        if self not in stack:
            return True
        later = stack[stack.index(self) + 1 :]
        wrapped = [*(patch._original for patch in later), getattr(owner, name, None)]
        is_on_top = all(p._wrapper is w for p, w in zip([self, *later], wrapped, strict=True))
        if self._is_shared and not is_on_top:
            return False
        stack.remove(self)
        if not self._inherited:
            self._set(self._original)
        elif self._is_shared:
            delattr(owner, name)
        else:
            vars(owner).pop(name, None)
        for patch in later:
            patch._apply()
        if not stack:
            del _stacks[key]
        return True

    def _apply(self) -> None:
        self._inherited = self._name not in vars(self._owner)
        self._original = getattr(self._owner, self._name)
        self._wrapper = self._wrap(self._original)
        self._set(self._wrapper)

    def _set(self, value: Any) -> None:
        if self._is_shared:
            setattr(self._owner, self._name, value)
        else:
            vars(self._owner)[self._name] = value


class Patches:
    """Values in place of single objects' attributes, until `remove` or a `with` block's end."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def has(self, owner: Any, name: str) -> bool:
        """Whether one of these is of this attribute."""
        return any(patch in self._patches for patch in _stacks.get((id(owner), name), ()))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give `owner` this attribute."""
        self._patches.append(Patch(owner, name, lambda original: value))

    def remove(self) -> None:
        """Leave every object as it was, or have a later patch of it do so."""
        while self._patches:
            self._patches.pop().undo()

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class SharedPatches:
    """Patches that are in place for as long as anyone holds them."""

    def __init__(self, targets: Callable[[], Iterable[Target]]) -> None:
        self.holders: tuple[Any, ...] = ()
        self._targets = targets
        self._patches: dict[tuple[int, str], Patch] = {}

    def hold(self, holder: object) -> None:
        """Put them in place, if they are not."""
        for owner, name, wrap in () if self.holders else self._targets():
            if (id(owner), name) not in self._patches:  # Or else it could not be undone.
                self._patches[id(owner), name] = Patch(owner, name, wrap)
        self.holders = (*(other for other in self.holders if other is not holder), holder)

    def release(self, holder: object) -> None:
        """Undo them, if nobody else holds them."""
        self.holders = tuple(other for other in self.holders if other is not holder)
        if not self.holders:
            self._patches = {key: patch for key, patch in self._patches.items() if not patch.undo()}
