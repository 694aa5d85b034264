"""Reading one tensor from an event file, by the extent that its index gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.events import SMALL_BYTES, decode_event, decode_tensor
from smdebug_lite.storage.index import Extent
from smdebug_lite.storage.step_file import piece_name
from smdebug_lite.storage.store import LocalStore

_ALIGNMENT = 64


class TensorReader:
    """Gives a tensor and its Unix time. A DamagedRecord's text completes "... because "."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store

    def read(self, key: str, name: str, extent: Extent, sealed: bool) -> tuple[np.ndarray, float]:
        """Read the record `name`. `sealed` says that we wrote it, so its checksum must hold."""
        start, length = extent
        try:
            if 0 <= length <= SMALL_BYTES:
                record: bytes | np.ndarray = self._store.read_range(key, start, length)
            else:
                record = self._read_large(key, start, length)
        except (OSError, TypeError, ValueError, OverflowError) as error:
            raise DamagedRecord(f"its file cannot be read there ({error})") from None
        event, content = decode_event(tfrecord.unframe(record, sealed))
        for value in event.summary.value:
            if value.tag == name or value.tag == name.encode(errors="replace").decode():
                return decode_tensor(value.tensor, content), event.wall_time
        raise DamagedRecord("the index points at another tensor's record")

    def read_pieces(
        self, key: str, name: str, shape: tuple[int, ...], extents: Sequence[Extent]
    ) -> tuple[np.ndarray, float]:
        """Put together a tensor that was stored in pieces."""
        whole, filled, wall_time = None, 0, 0.0
        try:
            size = math.prod(shape)
            for number, extent in enumerate(extents):
                piece, wall_time = self.read(key, piece_name(name, number), extent, sealed=True)
                if whole is None:
                    if size * piece.itemsize > self._store.size(key):
                        break
                    whole = np.empty(size, piece.dtype)
                whole[filled : filled + piece.size] = piece
                filled += piece.size
            if whole is not None and filled == size:
                return whole.reshape(shape), wall_time
        except (TypeError, ValueError):
            pass
        raise DamagedRecord(f"its pieces do not add up to its shape {shape}")

    def _read_large(self, key: str, start: int, length: int) -> np.ndarray:
        if start + length > self._store.size(key):  # First, so that a false length takes no memory.
            raise DamagedRecord("it is cut off, or not where the index says")
        # Place the record so that the content of a sealed one, which ends just before the seal, is
        # aligned. The array that the caller gets is then a view of this buffer.
        buffer = np.empty(length + _ALIGNMENT, np.uint8)
        content_end = buffer.ctypes.data + length - tfrecord.SEAL_BYTES - tfrecord.FOOTER_BYTES
        record = buffer[-content_end % _ALIGNMENT :][:length]
        return record[: self._store.read_into(key, start, record)]
