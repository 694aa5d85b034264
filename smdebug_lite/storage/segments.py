"""A row of append-only files, each of which takes a write whole or not at all, and its reader."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.store import LocalStore, Store

Block = TypeVar("Block")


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


class SegmentReader:
    """Follows segments whose records each begin with a JSON object. Damage costs one record.

    `on_damage` gets a file's key and what is wrong with it.
    """

    def __init__(self, store: Store, on_damage: Callable[[str, str], None]) -> None:
        self._store, self._on_damage = store, on_damage
        self._read_up_to: dict[str, int] = {}

    def new_blocks(self, key: str, parse: Callable[[bytes], Block]) -> Iterator[Block]:
        """What `parse` makes of each record that was written since the last call."""
        start = self._read_up_to.setdefault(key, 0)
        try:
            data = self._store.read(key, start) if self._store.size(key) > start else b""
        except OSError as error:
            return self._on_damage(key, str(error))
        position = 0
        while len(data) - position >= tfrecord.HEADER_BYTES:
            end, blocks = None, []
            try:
                head = data[position : position + tfrecord.HEADER_BYTES]
                end = position + len(head) + tfrecord.payload_length(head) + tfrecord.FOOTER_BYTES
                if end > len(data):
                    return None  # It is still being written, or its writer was killed.
                blocks.append(parse(bytes(tfrecord.unframe(data[position:end], sealed=True))))
            except DamagedRecord as error:
                self._on_damage(key, f"at byte {start + position}, {error}")
            if end is None and (end := _next_record(data, position)) is None:
                return None
            position, self._read_up_to[key] = end, start + end
            yield from blocks
        return None


def _next_record(data: bytes, damaged: int) -> int | None:
    """Where a damaged header leaves the length unknown, the next record is found by its text."""
    found = damaged + tfrecord.HEADER_BYTES
    while (found := data.find(b'{"', found + 1)) >= 0:
        with contextlib.suppress(DamagedRecord):
            tfrecord.payload_length(data[found - tfrecord.HEADER_BYTES : found])
            return found - tfrecord.HEADER_BYTES
    return None
