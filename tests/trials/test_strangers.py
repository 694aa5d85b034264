"""A stranger's run: it leads nowhere outside itself, blocks nothing and takes little memory."""

import contextlib
import json
import os
import random
import shutil
import tracemalloc

import pytest

from smdebug_lite.cli import main
from smdebug_lite.exceptions import DamagedRecord, SMDebugError
from smdebug_lite.storage import layout, tfrecord
from smdebug_lite.storage.stop_request import REQUEST, request_stop
from smdebug_lite.storage.store import MAX_FILE_BYTES, LocalStore
from smdebug_lite.trials import create_trial
from tests.expected import describe
from tests.trials.runs import Worker

EVENTS, INDEX = layout.event_file(1, "worker_0"), layout.index_file(1, "worker_0")


@pytest.fixture
def run(tmp_path):
    worker = Worker(tmp_path / "run")
    for step in range(3):
        worker.step(step, {"weight": [step] * 3, "text": ["a", "bc"]})
        worker.scalar("scalar/x", step, step)
    worker.close()
    return tmp_path / "run"


def rewrite_index(run, change):
    content = json.loads((run / INDEX).read_text())
    del content["crc32c"]
    change(content)
    (run / INDEX).write_text(json.dumps(content))


@pytest.mark.parametrize("key", [EVENTS, os.path.dirname(EVENTS), layout.EVENTS])
def test_a_link_is_followed_only_within_the_run(run, key):
    for place, inside in ((run / "moved", True), (run.parent / "outside", False)):
        (run / key).resolve().rename(place)
        (run / key).unlink(missing_ok=True)
        (run / key).symlink_to(place)
        refusal = pytest.raises(DamagedRecord, match="link out of the run")
        with contextlib.nullcontext() if inside else refusal:
            assert create_trial(run).tensor("weight").value(1).tolist() == [1] * 3


@pytest.mark.parametrize("name", ["../outside", "events/../../outside", "{}", "..\\outside"])
def test_an_index_names_no_file_outside_the_run(run, name):
    (run / EVENTS).rename(outside := run.parent / "outside")
    rewrite_index(run, lambda index: index["meta"].update(event_file_name=name.format(outside)))
    with pytest.raises(SMDebugError):
        create_trial(run).tensor("weight").value(1)


def test_a_reader_writes_through_no_link(run):
    (outside := run.parent / "precious").write_text("mine")
    (run / (REQUEST + layout.GROWING)).symlink_to(outside)
    with contextlib.suppress(OSError):
        request_stop(LocalStore(str(run)), "why")
    assert outside.read_text() == "mine"


@pytest.mark.parametrize("hazard", ["pipe", "endless", "nested"])
def test_no_file_blocks_a_reader_or_fills_its_memory(run, hazard, capsys):
    for path in [path for path in run.rglob("*") if path.is_file() and path.stat().st_size]:
        original = path.read_bytes()
        path.unlink()
        if hazard == "pipe":
            os.mkfifo(path)
        else:
            path.write_bytes(b"[" * 10**5)
        if hazard == "endless":
            os.truncate(path, 1000 * MAX_FILE_BYTES)
        tracemalloc.start()
        with contextlib.suppress(SMDebugError):
            describe(create_trial(run))
        assert main(["verify", str(run)]) == 1 and path.name in capsys.readouterr().out
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_FILE_BYTES, path
        path.unlink()
        path.write_bytes(original)


@pytest.mark.parametrize("length", [2**30, 2**40, 2**62])
def test_a_false_length_takes_no_memory(run, length):
    (run / EVENTS).write_bytes(tfrecord.header(length - 16))
    if length < 2**62:
        os.truncate(run / EVENTS, length if length > 2**31 else 1000)
    rewrite_index(run, lambda index: index["tensor_payload"][0].update(length=length))
    with pytest.raises(DamagedRecord, match="cut off"):
        create_trial(run).tensor("weight").value(1)


def test_a_collections_pattern_cannot_hang_a_reader(tmp_path):
    worker = Worker(tmp_path)
    worker.collect("slow", r"(\w+)+x$")
    worker.step(0, {"a" * 60: [1]})
    assert create_trial(tmp_path).tensor_names(collection="slow") == []


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 4)):
        place, byte = generator.randrange(len(data)), generator.choice(b'\0\1\x7f\x80\xff-9"[{')
        data[place] = byte if generator.random() < 0.6 else generator.randrange(256)
    return bytes(data)


def resealed(records, generator):
    """Changed within, and with checksums that hold: so the parsers behind them are reached."""
    chosen = generator.randrange(len(records))
    payload = mutated(records[chosen][tfrecord.HEADER_BYTES : -tfrecord.FOOTER_BYTES], generator)
    return b"".join([*records[:chosen], tfrecord.frame(payload), *records[chosen + 1 :]])


@pytest.mark.parametrize("cases", [120, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("key", [EVENTS, INDEX, layout.series_file(0, 0, "worker_0")])
def test_fuzzed_records_and_indexes_raise_only_our_errors(run, key, cases):
    shutil.rmtree(run / layout.SUMMARY, ignore_errors=True)
    rewrite_index(run, lambda index: None)
    original, generator, refused = (run / key).read_bytes(), random.Random(0), 0
    with (run / key).open("rb") as file:
        records = [] if key == INDEX else list(tfrecord.read_records(file))
    clean = describe(create_trial(run))
    for _ in range(cases):
        (run / key).write_bytes(
            resealed(records, generator) if records else mutated(original, generator)
        )
        try:
            trial = create_trial(run)
            assert trial.tensor("weight").value(2).tolist() == [2] * 3
            refused += describe(trial) != clean
        except SMDebugError:
            refused += 1
    assert refused > cases / 4
