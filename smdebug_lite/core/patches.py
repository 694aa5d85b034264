"""Wrappers in place of a framework's functions. Any number may share one, and go in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# An owner, a name, and what makes the wrapper.
Target = tuple[Any, str, Callable[[Any], Any]]

# The patches of each function, oldest first.
_stacks: dict[tuple[int, str], list[Patch]] = {}


class Patch:
    """Puts `wrap(original)` in place of a class's or a module's function, until `undo`."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._inherited = name not in vars(owner)
        self._apply()
        _stacks.setdefault((id(owner), name), []).append(self)

    def undo(self) -> bool:
        """Take the wrapper out. False if a stranger has wrapped it since: then it has to stay."""
        key = id(self._owner), self._name
        stack = _stacks.get(key, [])
        if self not in stack:
            return True
        later = stack[stack.index(self) + 1 :]
        wrapped = [*(patch._original for patch in later), getattr(self._owner, self._name)]
        if any(p._wrapper is not w for p, w in zip([self, *later], wrapped, strict=True)):
            return False
        stack.remove(self)
        if self._inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
        for patch in later:
            patch._inherited = self._name not in vars(self._owner)
            patch._apply()
        if not stack:
            del _stacks[key]
        return True

    def _apply(self) -> None:
        self._original = getattr(self._owner, self._name)
        self._wrapper = self._wrap(self._original)
        setattr(self._owner, self._name, self._wrapper)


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
