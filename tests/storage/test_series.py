import struct

import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.core.records import Scalar, StepId
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage import layout, tfrecord
from smdebug_lite.storage.events import DTYPE_CODES
from smdebug_lite.storage.series import SeriesReader, SeriesWriter
from smdebug_lite.storage.store import LocalStore

KEY = layout.series_file(0, 0, "w")


@pytest.fixture
def store(tmp_path):
    return LocalStore(str(tmp_path))


def scalar(step, value=None, name="x", time_us=5):
    value = np.float64(step) if value is None else value
    return Scalar(name, value, StepId(step, modes.EVAL, step + 100), time_us)


def write(store, steps, writer=None):
    """A block for each step."""
    writer = writer or SeriesWriter(store, 0, "w")
    for step in steps:
        writer.add(scalar(step))
        writer.flush()
    return writer


def follow(store):
    """A function that gives the new values, and the list of complaints."""
    damage = []
    reader = SeriesReader(store, lambda key, why: damage.append(key))
    return lambda: [v for block in reader.new_blocks() for v in block.rows["value"]], damage


def test_the_bytes_on_disk(store):
    write(store, [3])
    row = struct.pack("<qqqBd", 3, 103, 5, 2, 3.0)
    assert store.read(KEY) == tfrecord.frame(b'{"name": "x", "dtype": "float64"}\n' + row)


def test_every_dtype_keeps_its_bits_and_its_turn(store):
    writer, wanted = SeriesWriter(store, 0, "w"), []
    for step, dtype in enumerate(map(np.dtype, DTYPE_CODES)):
        wanted.append(np.frombuffer(b"\x01" + b"\xf3" * 15, dtype)[0])
        writer.add(scalar(step, wanted[-1], name="line\nbreak é"))
    writer.flush()
    blocks = list(SeriesReader(store, pytest.fail).new_blocks())
    assert {block[:2] for block in blocks} == {("w", "line\nbreak é")}
    got = [block.rows["value"][0] for block in blocks]
    assert [(v.dtype, v.tobytes()) for v in got] == [(v.dtype, v.tobytes()) for v in wanted]


def test_a_value_that_fits_no_row_costs_no_other(store):
    writer = SeriesWriter(store, 0, "w")
    writer.add(scalar(0))
    for wrong in (scalar(1, np.str_("a")), scalar(1, time_us=10**25)):
        with pytest.raises(SMDebugValueError, match="'x' needs a number"):
            writer.add(wrong)
    write(store, [2], writer)
    assert follow(store)[0]() == [0, 2]


def test_a_reader_follows_byte_by_byte(store):
    write(store, range(3))
    data = store.read(KEY)
    store.put(KEY, b"")
    (new_values, damage), seen = follow(store), {}
    for position in range(len(data)):
        store.append(KEY, [data[position : position + 1]])
        seen.update(dict.fromkeys(new_values(), position + 1))
    assert (seen, damage) == ({n: (n + 1) * len(data) // 3 for n in range(3)}, [])


def test_segments_are_read_in_order(store, monkeypatch):
    monkeypatch.setattr(LocalStore, "segment_bytes", 150)
    new_values, _ = follow(store)
    writer = write(store, range(3))
    assert new_values() == [0, 1, 2]
    write(store, range(3, 30), writer)
    write(store, [30], SeriesWriter(store, 1, "w"))
    assert new_values() == list(range(3, 31))
    assert len(store.list(layout.SERIES)) == 16


def test_any_flipped_byte_costs_its_block_alone(store):
    write(store, range(3))
    data = store.read(KEY)
    for position in range(len(data)):
        store.put(KEY, data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
        new_values, damage = follow(store)
        assert new_values() == [n for n in range(3) if n != 3 * position // len(data)]
        assert damage == [KEY] and new_values() == []


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"[" * 10**5,
        b'{"name": 1, "dtype": "int8"}\n',
        b'{"name": "x", "dtype": "object"}\n' + bytes(33),
        b'{"name": "x", "dtype": ["int8"]}\n',
        b'{"name": "x", "dtype": "int8"}\n' + bytes(25),
        b'{"name": "x", "dtype": "int8"}\n' + struct.pack("<qqqBb", 1, 1, 1, 9, 1),
    ],
    ids=lambda payload: str(len(payload)),
)
def test_what_is_no_block_is_passed_over(store, payload):
    store.put(KEY, tfrecord.frame(payload))
    write(store, [7])
    new_values, damage = follow(store)
    assert (new_values(), damage) == ([7], [KEY])


def test_after_a_torn_write_a_new_segment_begins(store):
    class FullDisk(LocalStore):
        room = None

        def append(self, key, parts):
            super().append(key, [b"".join(parts)[: self.room]])
            if self.room:
                raise OSError("No space left on device")

    disk = FullDisk(store.root)
    writer = write(disk, [0])
    disk.room = 20
    with pytest.raises(OSError, match="No space"):
        write(disk, [1], writer)
    disk.room = None
    write(disk, [2], writer)
    new_values, damage = follow(store)
    assert (new_values(), damage) == ([0, 2], [])
