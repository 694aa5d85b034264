"""A row of append-only files, each of which takes a write whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable

from smdebug_lite.storage.store import LocalStore


class Segments:
    """`key_of` names a segment by its number."""

    def __init__(self, store: LocalStore, key_of: Callable[[int], str]) -> None:
        self._store, self._key_of = store, key_of
        self._number = self._bytes = 0
        self._values: Counter[str] = Counter()

    def turn(self) -> bool:
        """Leave a segment that is full or was deleted. Says whether the next write begins one."""
        store = self._store
        if self._bytes and (
            self._bytes >= store.segment_bytes or not store.exists(self._key_of(self._number))
        ):
            self._begin_next()
        return not self._bytes

    def append(self, data: bytes, values: int) -> None:
        """Add records that hold so many values. After an OSError, none of them is there."""
        key = self._key_of(self._number)
        try:
            self._store.append(key, (data,))
        except OSError:
            self._take_back(key)
            raise
        self._bytes += len(data)
        self._values[key] += values

    def deleted_values(self) -> int:
        """How many were written to segments that are no longer there."""
        return sum(count for key, count in self._values.items() if not self._store.exists(key))

    def _take_back(self, key: str) -> None:
        whole = self._bytes
        with contextlib.suppress(OSError):
            if self._store.size(key) > whole:
                self._begin_next()  # A reader may have gone past the cut.
            if whole:
                os.truncate(self._store.path(key), whole)
            else:
                self._store.remove(key)

    def _begin_next(self) -> None:
        self._number, self._bytes = self._number + 1, 0
