import io
import struct

import numpy as np
import pytest
from google_crc32c import extend
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import tfrecord


def masked_crc_by_bits(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def sealed(body):
    body += tfrecord.SEAL_TAG
    return tfrecord.header(len(body) + 4) + body + tfrecord.seal(extend(0, body))


@given(st.binary())
def test_framing(payload):
    length = struct.pack("<Q", len(payload))
    record = length + masked_crc_by_bits(length) + payload + masked_crc_by_bits(payload)
    assert tfrecord.frame(payload) == record
    assert tfrecord.unframe(record, sealed=True) == payload
    assert bytes(tfrecord.unframe(np.frombuffer(record, np.uint8), sealed=None)) == payload


@given(st.binary())
def test_a_sealed_payloads_true_checksum_is_smdebugs_constant(body):
    record = sealed(body)
    assert record[-4:] == masked_crc_by_bits(record[12:-4]) == masked_crc_by_bits(b"0x12345678")
    assert extend(0, record[12:-4]) == tfrecord.SEALED_CRC


@pytest.mark.parametrize("record", [tfrecord.frame(b"some payload"), sealed(b"some payload")])
def test_every_flipped_bit_and_every_cut_is_caught(record):
    number = int.from_bytes(record, "little")
    flipped = [
        (number ^ 1 << bit).to_bytes(len(record), "little") for bit in range(8 * len(record))
    ]
    for damaged in [*flipped, *(record[:cut] for cut in range(len(record))), record + b"\0"]:
        with pytest.raises(DamagedRecord):
            tfrecord.unframe(damaged, sealed=True)


def test_smdebugs_constant_passes_only_in_smdebugs_files():
    record = tfrecord.frame(b"unsealed")[:-4] + masked_crc_by_bits(b"0x12345678")
    assert tfrecord.unframe(record, sealed=False) == tfrecord.unframe(record, None) == b"unsealed"
    with pytest.raises(DamagedRecord, match="checksum"):
        tfrecord.unframe(record, sealed=True)
    with pytest.raises(DamagedRecord, match="checksum"):
        tfrecord.unframe(sealed(b"body").replace(b"body", b"bodz"), sealed=None)


def test_a_growing_file_gives_its_whole_records():
    records = [tfrecord.frame(b"a" * size) for size in (3, 0, 5)]
    data, ends = b"".join(records), np.cumsum([len(record) for record in records])
    for cut in range(len(data) + 1):
        assert list(tfrecord.read_records(io.BytesIO(data[:cut]))) == records[: sum(ends <= cut)]


def test_a_false_length_takes_no_memory():
    assert list(tfrecord.read_records(io.BytesIO(tfrecord.header(2**62) + b"abc"))) == []
