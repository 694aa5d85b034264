import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import modes
from smdebug_lite.core.records import StepId
from smdebug_lite.exceptions import DamagedRecord, SMDebugNotImplementedError
from smdebug_lite.storage.index import StepIndex, split_index

NAMES = st.text(max_size=5) | st.sampled_from(['}, "tensor_payload": ', "\ud800", "a}"])
NUMBERS = st.integers(0, 2**40)
EXTENTS = st.tuples(NUMBERS, NUMBERS)
SHAPES = st.lists(NUMBERS, max_size=3).map(tuple)
INDEXES = st.builds(
    StepIndex,
    at=st.builds(StepId, NUMBERS, st.sampled_from(modes), NUMBERS),
    event_file=st.none() | st.just("events/a/b.tfevents"),
    time_us=st.none() | st.integers(1, 2**60),
    records=st.dictionaries(NAMES, EXTENTS, max_size=3),
    shapes=st.dictionaries(NAMES, SHAPES, max_size=2),
    pieces=st.dictionaries(NAMES, st.tuples(SHAPES, st.lists(EXTENTS, max_size=2)), max_size=2),
    mirrors=st.lists(NAMES, max_size=2),
    mirrors_only=st.booleans(),
    marks=st.lists(NAMES, max_size=2),
)
SAMPLE = StepIndex(StepId(4, modes.EVAL, 1), "events/e", 9, 1, {"a": (0, 50)}, {"b": (2, 3)})


def edited(**meta):
    content = json.loads(SAMPLE.encode())
    del content["crc32c"]
    content["meta"].update(meta)
    return json.dumps(content).encode()


@given(INDEXES)
def test_round_trip(index):
    data = index.encode()
    assert StepIndex.decode(data, index.at.step) == index
    head, listing = split_index(data)
    assert json.loads(head) == {"meta": json.loads(data)["meta"]}
    index.at, index.marks = StepId(0, modes.PREDICT, 77), ["other"]
    assert split_index(index.encode())[1] == listing
    index.records["one more"] = (1, 2)
    assert split_index(index.encode())[1] != listing


def test_it_has_the_keys_that_smdebug_reads():
    content = json.loads(SAMPLE.encode())
    wanted = {"mode": "EVAL", "mode_step": 1, "event_file_name": "events/e"}
    assert content["meta"].items() >= wanted.items()
    assert content["tensor_payload"] == [{"tensorname": "a", "start_idx": 0, "length": 50}]
    assert content["shape_payload"] == [{"tensorname": "b", "originalname": "b", "shape": [2, 3]}]


def test_smdebugs_index():
    entries = [{"tensorname": "a", "start_idx": start, "length": 9} for start in (0, 9)]
    data = json.dumps({"tensor_payload": entries, "meta": {"mode": "TRAIN", "mode_step": 2}})
    index = StepIndex.decode(data.encode(), 5)
    assert (index.at, index.format_version, index.records) == (
        (5, modes.TRAIN, 2),
        0,
        {"a": (9, 9)},
    )
    assert split_index(data.encode()) == (data.encode(), b"")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[" * 10**5,
        SAMPLE.encode()[:-5],
        SAMPLE.encode().replace(b'"mode_step": 1', b'"mode_step": 3'),
        edited(mode="TEST"),
        edited(mode_step=float("inf")),
        edited(marks=[1]),
        edited(event_file_name="../../other/file"),
        edited(event_file_name="events\\..\\..\\file"),
        edited().replace(b"[2, 3]", b'"23"'),
        edited().replace(b"[2, 3]", b"[-1]"),
    ],
    ids=lambda data: str(len(data)),
)
def test_what_is_no_index(data):
    with pytest.raises(DamagedRecord):
        StepIndex.decode(data, 4)


def test_a_later_format_is_refused():
    with pytest.raises(SMDebugNotImplementedError, match="version 2"):
        StepIndex.decode(edited(format_version=2, mode="NEW"), 4)


@given(st.integers(0, 250), st.integers(0, 4), st.text('{}[]",:0-e.nul ', max_size=4))
def test_a_mangled_index_raises_only_our_errors(position, replaced, new):
    data = bytearray(edited())
    data[position : position + replaced] = new.encode()
    with contextlib.suppress(DamagedRecord, SMDebugNotImplementedError):
        assert StepIndex.decode(bytes(data), 4).at.step == 4
