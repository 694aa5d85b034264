"""Matching names against a user's regular expression, in bounded time.

`re` tries every way in which a pattern could match, one after another, and holds the GIL meanwhile.
For `(\\w+)+x` on a name of 40 letters that takes days. So we count those ways first. Where they are
few, as they nearly always are, `re` answers. Otherwise the pattern is walked as a graph, with no
state visited twice at one position, which gives the same answer.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

from smdebug_lite.exceptions import SMDebugValueError

# The parser of `re` itself, so that no second reading of a pattern can differ from the first.
_parser, _compiler = (
    import_module(name)
    for name in (
        ("re._parser", "re._compiler")
        if sys.version_info >= (3, 11)
        else ("sre_parse", "sre_compile")
    )
)

_MAX_WAYS = 4_000_000  # Some tens of milliseconds in `re`.
_MAX_STATES = 10_000
_MAX_VISITS = 10_000_000
_FEW_TURNS = 16
_USUAL_NAME_LENGTH = 128

_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_LOOKAROUNDS = ("ASSERT", "ASSERT_NOT")
_SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE")

# At most `factor` ways to match from one position, times the ways to cut the name `cuts` times.
Ways = tuple[int, int]
_COUNTLESS: Ways = _MAX_WAYS, 0


@lru_cache(maxsize=4096)
def finder(pattern: str | re.Pattern[str], at_start: bool = False) -> Callable[[str], bool]:
    """A function that says whether `re.search`, or with `at_start` `re.match`, finds the pattern.

    Raises `re.error` for a wrong pattern, and SMDebugValueError if its time cannot be bounded.
    """
    compiled = re.compile(pattern)
    tree = _parser.parse(compiled.pattern, compiled.flags)
    factor, cuts = _ways(tree)
    cuts += not at_start
    lengths = (1 << power for power in range(22, -1, -1))
    longest = next((n for n in lengths if factor * math.comb(n + cuts, cuts) < _MAX_WAYS), -1)
    direct = compiled.match if at_start else compiled.search
    graph = lru_cache(lambda: _Graph(compiled.pattern, tree))
    if longest < _USUAL_NAME_LENGTH:
        graph()  # A refusal belongs to the moment when the pattern is given.

    def finds(name: str) -> bool:
        return direct(name) is not None if len(name) <= longest else graph().finds(name, at_start)

    return finds


def _ways(items: Any) -> Ways:
    factor, cuts = 1, 0
    for op, value in items:
        own = _ways_of_item(str(op), value)
        factor, cuts = min(factor * own[0], _MAX_WAYS), cuts + own[1]
    return (factor, cuts) if cuts < 64 else _COUNTLESS


def _ways_of_item(kind: str, value: Any) -> Ways:
    if kind in ("BRANCH", "GROUPREF_EXISTS"):
        each = [_ways(branch or ()) for branch in (value[1] if kind == "BRANCH" else value[1:])]
        return sum(factor for factor, _ in each), max(cuts for _, cuts in each)
    if kind in ("SUBPATTERN", "ATOMIC_GROUP", *_LOOKAROUNDS):
        return _ways(value if kind == "ATOMIC_GROUP" else value[-1])
    if not kind.endswith("REPEAT"):
        return 1, 0
    least, most, body = value
    factor, cuts = _ways(body)
    if not body.getwidth()[0]:  # A turn that takes no text still takes time.
        factor += 1
    if most <= _FEW_TURNS:
        return factor**most * (most - least + 1), cuts * most
    return (1, int(least < most)) if (factor, cuts) == (1, 0) else _COUNTLESS


class _Graph:
    """The pattern as states. Each has a test, or None, and the states that follow if it passes."""

    _END = 0

    def __init__(self, pattern: str, tree: Any) -> None:
        self._pattern = pattern
        self._states: list[tuple[Any, list[int]]] = [(None, [])]
        self._looks_around = False
        self._first = self._link(tree, tree.state.flags, self._END)

    def finds(self, name: str, at_start: bool) -> bool:
        if len(self._states) * len(name) ** (1 + self._looks_around) > _MAX_VISITS:
            raise SMDebugValueError(
                f"{self._pattern!r:.200} would take too long on a name of {len(name):,} "
                "characters. Write it with fewer repeats such as * and +."
            )
        starts = range(1 if at_start else len(name) + 1)
        return self._reaches_end([(self._first, start) for start in starts], name, {})

    def _reaches_end(
        self, waiting: list[tuple[int, int]], name: str, looked: dict[tuple[int, int], bool]
    ) -> bool:
        seen = set()
        while waiting:
            state, position = place = waiting.pop()
            if state == self._END:
                return True
            if place in seen:
                continue
            seen.add(place)
            test, following = self._states[state]
            if isinstance(test, tuple):
                first, back, wanted = test
                if place not in looked:
                    inner = [(first, position - back)] if back <= position else []
                    looked[place] = self._reaches_end(inner, name, looked)
                if looked[place] != wanted:
                    continue
            elif test is not None:
                if not (match := test(name, position)):
                    continue
                position = match.end()
            waiting += [(after, position) for after in following]
        return False

    def _link(self, items: Any, flags: int, after: int) -> int:
        """Add states for these items, leading to `after`, and give the first."""
        for op, value in reversed(items):
            kind = str(op)
            if kind in _SINGLE:
                alone = _parser.SubPattern(_parser.State(), [(op, value)])
                after = self._add(_compiler.compile(alone, flags).match, after)
            elif kind == "SUBPATTERN":
                _, on, off, body = value
                kept = flags & ~_parser.TYPE_FLAGS if on & _parser.TYPE_FLAGS else flags
                after = self._link(body, (kept | on) & ~off, after)
            elif kind == "BRANCH":
                after = self._add(None, *(self._link(branch, flags, after) for branch in value[1]))
            elif kind in _LOOKAROUNDS:
                direction, body = value
                self._looks_around = True
                back = body.getwidth()[0] if direction < 0 else 0
                after = self._add(
                    (self._link(body, flags, self._END), back, kind == "ASSERT"), after
                )
            elif kind in _REPEATS:
                after = self._link_repeat(value, flags, after)
            else:
                raise self._refusal("backreference, atomic group or possessive repeat")
        return after

    def _link_repeat(self, repeat: Any, flags: int, after: int) -> int:
        least, most, body = repeat
        if most == _parser.MAXREPEAT:
            first = self._add(None, after)
            self._states[first][1].append(self._link(body, flags, first))
        else:
            first = after
            for _ in range(most - least):
                first = self._add(None, after, self._link(body, flags, first))
        for _ in range(least):
            first = self._add(None, self._link(body, flags, first))
        return first

    def _add(self, test: Any, *following: int) -> int:
        if len(self._states) >= _MAX_STATES:
            raise self._refusal("large counts and long lists")
        self._states.append((test, list(following)))
        return len(self._states) - 1

    def _refusal(self, part: str) -> SMDebugValueError:
        return SMDebugValueError(
            f"{self._pattern!r:.200} could take hours to match one name. Write it with fewer "
            f"repeats such as * and +, or without its {part}."
        )
