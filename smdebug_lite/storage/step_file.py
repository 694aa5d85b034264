"""One worker's event file for one step: writing it with its index, and reading a tensor from it.

The event file grows under a temporary name. `publish` renames it and only then writes the index,
atomically, so whatever a reader can list it can read. No file stays open between calls.

A small record costs far more to fetch and to parse than to verify, and two shortcuts spare both.
A small file that is asked for again and again is read whole and kept. And a record that is laid
out like the last one of its name has its content taken from the same place, without protobuf.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from google_crc32c import extend

from smdebug_lite.core.records import StepId
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout, tfrecord
from smdebug_lite.storage.events import (
    DTYPE_CODES,
    SMALL_BYTES,
    TensorEncoder,
    decode_event,
    decode_tensor,
)
from smdebug_lite.storage.index import Extent, StepIndex
from smdebug_lite.storage.proto import field
from smdebug_lite.storage.store import Buffer, LocalStore, Store

# A protobuf message ends at 2 GiB, so a larger tensor is stored in pieces.
MAX_RECORD_BYTES = (1 << 31) - (1 << 20)
PIECE_BYTES = 1 << 28

_BUFFER_BYTES = 1 << 20

KEPT_BYTES = 32 << 20
_KEPT_FILE_BYTES = 4 << 20
_FIRST_READS = 4
_BYTES_PER_READ = 32 << 10  # Reading this much more costs about as much as one more read.
_BYTES_PER_REQUEST = 256 << 10

_MAX_RECORD_BYTES = 1 << 31  # Protobuf's limit.
_KEEPING = threading.Lock()  # A remote store reads several files at once.
_ALIGNMENT = 64
_FOOTER = tfrecord.SMDEBUG_FOOTER.to_bytes(tfrecord.FOOTER_BYTES, "little")
_PAYLOAD = slice(tfrecord.HEADER_BYTES, -tfrecord.FOOTER_BYTES)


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


class _Form(NamedTuple):
    """How a record is laid out. `description` runs from its name up to its content."""

    length: int
    header: bytes
    description: bytes
    description_start: int
    content: slice
    dtype: np.dtype
    shape: tuple[int, ...]


class TensorReader:
    """Reads the tensors of one run. A DamagedRecord's text completes "... because "."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._forms: dict[str, _Form] = {}
        self._kept: dict[str, bytes] = {}
        self._kept_bytes = 0
        self._reads: dict[str, int] = {}

    def read(self, key: str, name: str, start: int, length: int, sealed: bool) -> np.ndarray:
        """Read the record `name`. `sealed` says that we wrote it, so its checksum must hold."""
        record = self._fetch(key, start, length)
        if not isinstance(record, bytes):
            return _parse(record, name, sealed)[0]
        if form := self._forms.get(name):
            size, header, description, description_start, content, dtype, shape = form
            if (
                len(record) == size
                and record.startswith(header)
                and record.startswith(description, description_start)
                and record.endswith(_FOOTER)
                and (not sealed or extend(0, record[_PAYLOAD]) == tfrecord.SEALED_CRC)
            ):
                return np.ndarray(shape, dtype, bytearray(record[content]))
        array = _parse(record, name, sealed)[0]
        if form := _form_of(record, name, array):
            self._forms[name] = form
        return array

    def read_with_time(
        self, key: str, name: str, start: int, length: int, sealed: bool
    ) -> tuple[np.ndarray, float]:
        """As `read`, with the record's Unix time."""
        return _parse(self._fetch(key, start, length), name, sealed)

    def read_pieces(
        self, key: str, name: str, shape: tuple[int, ...], extents: Sequence[Extent]
    ) -> tuple[np.ndarray, float]:
        """Put together a tensor that was stored in pieces; with its Unix time."""
        whole, filled, time = None, 0, 0.0
        try:
            size = math.prod(shape)
            for number, (start, length) in enumerate(extents):
                piece, time = self.read_with_time(
                    key, piece_name(name, number), start, length, True
                )
                if whole is None:
                    if size * piece.itemsize > self._store.size(key):
                        break
                    whole = np.empty(size, piece.dtype)
                whole[filled : filled + piece.size] = piece
                filled += piece.size
            if whole is not None and filled == size:
                return whole.reshape(shape), time
        except (OSError, TypeError, ValueError):
            pass
        raise DamagedRecord(f"its pieces do not add up to its shape {shape}")

    def forget_files(self) -> None:
        """Let go of the files that were kept whole."""
        with _KEEPING:
            self._kept, self._reads, self._kept_bytes = {}, {}, 0

    def _fetch(self, key: str, start: int, length: int) -> bytes | np.ndarray:
        try:
            if not 0 <= length <= SMALL_BYTES or start < 0:
                return self._fetch_large(key, start, length)
            if whole := self._kept.get(key) or self._keep_if_worthwhile(key):
                return whole[start : start + length]
            return self._store.read_range(key, start, length)
        except (OSError, TypeError, ValueError, OverflowError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise DamagedRecord(f"the file cannot be read there ({cause})") from None

    def _keep_if_worthwhile(self, key: str) -> bytes | None:
        """The whole file, once its single reads have cost as much as that. Else None."""
        reads = self._reads[key] = self._reads.get(key, 0) + 1
        if reads < _FIRST_READS or reads.bit_count() > 1:  # Ask for the size at 4, 8, 16, ...
            return None
        size = self._store.size(key)
        per_read = _BYTES_PER_REQUEST if self._store.remote else _BYTES_PER_READ
        if size > min(reads * per_read, _KEPT_FILE_BYTES):
            return None
        whole = self._store.read_range(key, 0, size)
        with _KEEPING:
            # The newest goes first: that suits a walk step by step, and one tensor by tensor too.
            while self._kept and self._kept_bytes + size > KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem()[1])
            self._reads.pop(key, None)
            self._kept[key] = whole
            self._kept_bytes += len(whole)
        return whole

    def _fetch_large(self, key: str, start: int, length: int) -> np.ndarray:
        # Checked first, so that a false length takes no memory.
        if (
            start < 0
            or not 0 <= length <= _MAX_RECORD_BYTES
            or start + length > self._store.size(key)
        ):
            raise DamagedRecord("it is cut off, or not where the index says")
        # Place the record so that the content of a sealed one, which ends just before the seal, is
        # aligned. The array that the caller gets is then a view of this buffer.
        buffer = np.empty(length + _ALIGNMENT, np.uint8)
        content_end = buffer.ctypes.data + length - tfrecord.SEAL_BYTES - tfrecord.FOOTER_BYTES
        record = buffer[-content_end % _ALIGNMENT :][:length]
        return record[: self._store.read_into(key, start, record)]


def _parse(record: bytes | np.ndarray, name: str, sealed: bool) -> tuple[np.ndarray, float]:
    event, content = decode_event(tfrecord.unframe(record, sealed))
    for value in event.summary.value:
        if value.tag == name or value.tag == name.encode(errors="replace").decode():
            return decode_tensor(value.tensor, content), event.wall_time
    raise DamagedRecord("the index points at another tensor's record")


def _form_of(record: bytes, name: str, array: np.ndarray) -> _Form | None:
    """The form of a record that gave `array`, if its bytes lie there in just one place."""
    content = field(4, array.tobytes()) if array.dtype.kind in "biufc" and array.size else b""
    tag, found = record.find(field(1, name.encode(errors="replace"))), record.find(content)
    if not content or not 0 <= tag < found or found != record.rfind(content):
        return None
    end = found + len(content)
    start = end - array.nbytes
    header = record[: tfrecord.HEADER_BYTES]
    place = slice(start, end)
    return _Form(len(record), header, record[tag:start], tag, place, array.dtype, array.shape)
