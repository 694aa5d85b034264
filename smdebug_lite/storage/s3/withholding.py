"""A step without the job's data: what is uploaded of it unless batches were asked for.

Every other record keeps its place, so the whole step can take this one's place later, also under a
reader that has the shorter index.
"""

from __future__ import annotations

import dataclasses
import os
from typing import BinaryIO

from google_crc32c import extend

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.index import StepIndex

_COPY_BYTES = 1 << 20
_PADDING_TAG = b"\xf2\x07"  # Field 126, bytes: unknown to every reader of events.
_LENGTH_BYTES = 5


def public_index(index: StepIndex) -> StepIndex:
    """The index with no word of the private tensors."""
    private = set(index.private)
    kept = {
        name: {
            tensor: entry for tensor, entry in getattr(index, name).items() if tensor not in private
        }
        for name in ("records", "pieces", "shapes", "shards")
    }
    return dataclasses.replace(index, **kept)  # type: ignore[arg-type]


def copy_public(source: BinaryIO, target: BinaryIO, public: StepIndex) -> None:
    """Copy an event file, with padding in place of each record that `public` does not list."""
    extents = [*public.records.values(), *(e for _, own in public.pieces.values() for e in own)]
    listed, position = {start for start, _ in extents}, 0
    end = os.fstat(source.fileno()).st_size
    while head := source.read(tfrecord.HEADER_BYTES):
        length = tfrecord.payload_length(head) if len(head) == tfrecord.HEADER_BYTES else end
        if position + len(head) + length + tfrecord.FOOTER_BYTES > end:
            raise DamagedRecord("its event file is cut off")
        target.write(head)
        if position in listed:
            for size in _turns(length + tfrecord.FOOTER_BYTES):
                target.write(source.read(size))
        else:
            _pad(target, length)
        position = source.seek(position + len(head) + length + tfrecord.FOOTER_BYTES)


def _pad(target: BinaryIO, length: int) -> None:
    """A sealed payload of this length that holds only zeros, and its footer."""
    zeros = length - len(_PADDING_TAG) - _LENGTH_BYTES - tfrecord.SEAL_BYTES
    # A varint of a fixed width, so that any length can be met.
    digits = [zeros >> 7 * place & 0x7F | 0x80 for place in range(_LENGTH_BYTES)]
    head = _PADDING_TAG + bytes([*digits[:-1], digits[-1] & 0x7F])
    crc = extend(0, head)
    target.write(head)
    for part in map(bytes, _turns(zeros)):
        crc = extend(crc, part)
        target.write(part)
    target.write(tfrecord.SEAL_TAG + tfrecord.seal(extend(crc, tfrecord.SEAL_TAG)))


def _turns(length: int) -> list[int]:
    return [min(_COPY_BYTES, length - start) for start in range(0, length, _COPY_BYTES)]
