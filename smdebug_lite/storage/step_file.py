"""Writing one worker's event file and index for one step.

The event file grows under a temporary name. `publish` renames it and only then writes the index,
atomically, so whatever a reader can list it can read. No file stays open between calls.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from smdebug_lite.core.records import StepId
from smdebug_lite.storage import layout
from smdebug_lite.storage.events import DTYPE_CODES, SMALL_BYTES, TensorEncoder
from smdebug_lite.storage.index import Extent, StepIndex
from smdebug_lite.storage.store import Buffer, LocalStore

# A protobuf message ends at 2 GiB, so a larger tensor is stored in pieces.
MAX_RECORD_BYTES = (1 << 31) - (1 << 20)
PIECE_BYTES = 1 << 28

_BUFFER_BYTES = 1 << 20


def piece_name(name: str, number: int) -> str:
    """The name in the record that holds one piece of a tensor."""
    return f"smdebug/pieces/{number}/{name}"


class StepFile:
    """A step being written. Failures are OSErrors, after which only `discard` makes sense."""

    def __init__(
        self,
        store: LocalStore,
        worker: str,
        at: StepId,
        time_us: int,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.index = StepIndex(at, time_us=time_us)
        self.key = layout.event_file(at.step, worker)
        self.discarded = False
        self.settled = False  # It was published or discarded, and takes nothing more.
        self._store = store
        self._worker = worker
        self._encoder = TensorEncoder(at, time_us / 1e6)
        self._on_progress = on_progress
        self._buffer: list[bytes] = []
        self._size = 0  # Of the file and the buffer together.
        self._written = 0

    @property
    def nbytes(self) -> int:
        """The event file's length so far."""
        return self._size

    def add_bytes(self, name: str, code: int, shape: tuple[int, ...], content: bytes) -> None:
        """Add a small tensor from its bytes and dtype number."""
        self.index.records[name] = self._add_record(self._encoder.small(name, code, shape, content))

    def add(self, name: str, array: np.ndarray, encoder: TensorEncoder | None = None) -> None:
        """Add any tensor. Another `encoder` gives its record another step or time."""
        encoder = encoder or self._encoder
        code = DTYPE_CODES.get(array.dtype.name)
        if code and array.nbytes <= SMALL_BYTES:
            record = encoder.small(name, code, array.shape, array.tobytes())
            self.index.records[name] = self._add_record(record)
        elif array.nbytes <= MAX_RECORD_BYTES or not code:
            self.index.records[name] = self._add_parts(encoder.parts(name, array))
        else:
            flat, length = array.reshape(-1), PIECE_BYTES // array.itemsize
            extents = [
                self._add_parts(encoder.parts(piece_name(name, n), flat[start : start + length]))
                for n, start in enumerate(range(0, flat.size, length))
            ]
            self.index.records.pop(name, None)
            self.index.pieces[name] = (array.shape, extents)

    def flush(self) -> None:
        """Write out the buffered records."""
        if self._buffer:
            self._add_parts(())

    def publish(self) -> bytes:
        """Make the step visible to readers, and return its index; nothing if it held nothing."""
        self.flush()
        if self._size:
            self._store.publish(self.key)
            self.index.event_file = self.key
        if not (self.index.records or self.index.shapes or self.index.pieces or self.index.shards):
            return b""
        encoded = self.index.encode()
        self._store.put(layout.index_file(self.index.at.step, self._worker), encoded)
        return encoded

    def discard(self) -> None:
        """Give the step up, and free the disk space that it took."""
        self.discarded = self.settled = True
        self._buffer.clear()
        self._store.remove(self.key + layout.GROWING)
        self._store.remove(self.key)
        with contextlib.suppress(OSError):  # Unless another worker's file is in it.
            os.rmdir(os.path.dirname(self._store.path(self.key)))

    def _add_record(self, record: bytes) -> Extent:
        start = self._size
        self._buffer.append(record)
        self._size += len(record)
        if self._size - self._written >= _BUFFER_BYTES:
            self.flush()
        return start, len(record)

    def _add_parts(self, parts: Iterable[Buffer]) -> Extent:
        start, key = self._size, self.key + layout.GROWING
        if self._written and self._store.size(key) != self._written:
            raise OSError(f"{self._store.path(key)} was changed while it was being written")
        private = bool(self.index.private)
        self._store.append(key, self._after_buffer(parts), not self._written, private)
        self._written = self._size
        return start, self._size - start

    def _after_buffer(self, parts: Iterable[Buffer]) -> Iterator[Buffer]:
        yield b"".join(self._buffer)
        self._buffer.clear()
        for part in parts:
            yield part
            self._size += len(part)
            self._on_progress()
