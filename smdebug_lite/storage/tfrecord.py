"""TFRecord framing.

    u64 length | u32 masked CRC32C of the length | payload | u32 masked CRC32C of the payload

smdebug writes the constant `SMDEBUG_FOOTER` in place of the last field and rejects any other;
TensorFlow rejects a wrong checksum. A *sealed* payload satisfies both: it ends with a spare
protobuf field, chosen so that the payload's true checksum is that constant.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from google_crc32c import extend

from smdebug_lite.exceptions import DamagedRecord

HEADER_BYTES = 12
FOOTER_BYTES = 4
SMDEBUG_FOOTER = 0x062DC0B3
SEALED_CRC = extend(0, b"0x12345678")  # That footer before masking.

SEAL_TAG = b"\xfd\x07"  # Field 127, fixed32.
SEAL_BYTES = 6
_SEAL_XOR = 0xF204669E

_TURN_BYTES = 1 << 20

_HEADER = struct.Struct("<QI")
_U32 = struct.Struct("<I")
_TWO_U32 = struct.Struct("<II")


def masked_crc(data: bytes | np.ndarray) -> int:
    """The checksum as TFRecord stores it."""
    return _masked(extend(0, data))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header(length: int) -> bytes:
    """The bytes before a payload of this length."""
    return _HEADER.pack(length, masked_crc(length.to_bytes(8, "little")))


def frame(payload: bytes) -> bytes:
    """A whole record, with an ordinary checksum."""
    return header(len(payload)) + payload + _U32.pack(masked_crc(payload))


def seal(crc: int) -> bytes:
    """The last 8 bytes of a sealed record, from the CRC32C of its payload up to `SEAL_TAG`."""
    return _TWO_U32.pack(crc ^ _SEAL_XOR, SMDEBUG_FOOTER)


def payload_length(head: bytes | np.ndarray) -> int:
    """The length that a record's header states, if the header's own checksum holds."""
    length, crc = _HEADER.unpack_from(head)  # type: ignore[arg-type]
    if crc != masked_crc(head[:8]):
        raise DamagedRecord("its header fails the checksum")
    return length


def unframe(record: bytes | np.ndarray, sealed: bool | None) -> bytes | np.ndarray:
    """Check a whole record and return its payload.

    smdebug's own payloads cannot be checked, and pass unless `sealed`. With None, the payload's
    last field tells which kind it is.
    """
    size = len(record) - HEADER_BYTES - FOOTER_BYTES
    if size < 0 or payload_length(record) != size:
        raise DamagedRecord("it is cut off, or not where the index says")
    payload = record[HEADER_BYTES:-FOOTER_BYTES]
    (footer,) = _U32.unpack_from(record, HEADER_BYTES + size)  # type: ignore[arg-type]
    if sealed is None:
        sealed = bytes(payload[-SEAL_BYTES:][:2]) == SEAL_TAG
    if (sealed or footer != SMDEBUG_FOOTER) and footer != masked_crc(payload):
        raise DamagedRecord("it fails its checksum")
    return payload


def read_records(file: BinaryIO) -> Iterator[bytes]:
    """Yield each whole record, unchecked. Stops quietly at one that is still being written."""
    position = file.tell()
    end = file.seek(0, 2)
    file.seek(position)
    while end - position >= HEADER_BYTES:
        size = HEADER_BYTES + payload_length(file.read(HEADER_BYTES)) + FOOTER_BYTES
        if size > end - position:
            return
        file.seek(position)
        yield file.read(size)
        position += size


class Scan(NamedTuple):
    """The offset and length of each good record, the first fault, and whether the end is torn."""

    good: set[tuple[int, int]]
    problem: str
    cut_off: bool


def scan(file: BinaryIO, sealed: bool) -> Scan:
    """Check every record in little memory. Unless `sealed`, smdebug's footer passes as well."""
    good: set[tuple[int, int]] = set()
    problem, position = "", 0
    while head := file.read(HEADER_BYTES):
        try:
            length = left = payload_length(head)
        except struct.error:
            return Scan(good, problem, True)
        except DamagedRecord as error:  # Where the next record begins is unknown.
            return Scan(good, problem or f"at byte {position}, {error}", False)
        crc = 0
        while left and (turn := file.read(min(left, _TURN_BYTES))):
            crc, left = extend(crc, turn), left - len(turn)
        if len(footer := file.read(FOOTER_BYTES)) < FOOTER_BYTES:
            return Scan(good, problem, True)
        size = HEADER_BYTES + length + FOOTER_BYTES
        if _U32.unpack(footer)[0] in (_masked(crc), None if sealed else SMDEBUG_FOOTER):
            good.add((position, size))
        else:
            problem = problem or f"the record at byte {position} fails its checksum"
        position += size
    return Scan(good, problem, False)
