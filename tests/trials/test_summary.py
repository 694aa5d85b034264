"""A summary gives just what the index files do, and is never needed."""

import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smdebug_lite import SaveConfig, modes
from smdebug_lite.storage import layout, summary, tfrecord
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial, saved_steps
from tests.capture.toy_hook import ToyHook
from tests.expected import describe
from tests.trials.runs import flip

SUMMARY = layout.summary_file(0, "worker_0")


def record(folder, turns=((modes.TRAIN, 9, 2),), interval=1, **options):
    with ToyHook(
        folder, save_config=SaveConfig(save_interval=interval), save_all=True, **options
    ) as hook:
        for mode, steps, size in turns:
            hook.set_mode(mode)
            for _ in range(steps):
                hook.run(w=np.full(size, hook.step), **{f"only_{size}": np.ones(1)})
                hook.save_scalar("x", hook.step)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The keys that are read whole."""
    keys, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda s, key, *a: keys.append(key) or read(s, key, *a))
    return keys


TURNS = st.lists(
    st.tuples(st.sampled_from([modes.TRAIN, modes.EVAL]), st.integers(1, 7), st.integers(1, 3)),
    min_size=1,
    max_size=5,
)


@settings(max_examples=20)
@given(first=TURNS, second=TURNS, interval=st.integers(1, 3))
def test_a_run_reads_the_same_without_it(tmp_path_factory, first, second, interval):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "_RECORD_STEPS", 5)
        run = record(tmp_path_factory.mktemp("run"), first, interval)
        record(run, second, interval, resume=True)
    with_it = describe(create_trial(run))
    shutil.rmtree(run / layout.SUMMARY)
    assert describe(create_trial(run)) == with_it


def test_opening_reads_no_index_and_no_series(tmp_path, reads):
    run = record(tmp_path)
    reads.clear()
    trial = create_trial(run)
    assert len(trial.tensor("w").values()) == 9 and "scalar/x" in trial.tensor_names()
    assert [key for key in reads if key.startswith((layout.INDEX, layout.SERIES))] == []
    assert trial.tensor("scalar/x").value(8) == 8


def test_steps_that_were_deleted_are_not_listed(tmp_path):
    (record(tmp_path) / layout.index_file(4, "worker_0")).unlink()
    assert create_trial(tmp_path).steps() == [0, 1, 2, 3, 5, 6, 7, 8]


def test_damage_to_it_costs_nothing(tmp_path, warned):
    expected = describe(create_trial(record(tmp_path)))
    flip(tmp_path / SUMMARY, 30)
    assert describe(create_trial(tmp_path)) == expected
    assert len(warned) == 1 and SUMMARY in warned[0]


@pytest.mark.parametrize("kind", ["bomb", "nested", "endless row", "row of text"])
def test_a_hostile_one_is_passed_over(tmp_path, kind):
    expected = describe(create_trial(record(tmp_path)))
    listing = (tmp_path / layout.index_file(0, "worker_0")).read_bytes()
    count = 10**17 if kind == "endless row" else "9"
    head = {"rows": [[0, 0, 1, 1, count, 1, 0, []]], "files": [], "closed": True}
    content = json.dumps(head).encode() + b"\n" + listing
    if kind in ("bomb", "nested"):
        content = bytes(summary.MAX_INFLATED_BYTES + 1) if kind == "bomb" else b"[" * 10**6
    (tmp_path / SUMMARY).write_bytes(tfrecord.frame(zlib.compress(content, 1)))
    trial = create_trial(tmp_path)
    assert trial.tensor("scalar/x").steps() == list(range(9))
    assert describe(trial) == expected


def test_many_take_no_more_memory_than_their_limit(tmp_path, monkeypatch):
    for number in range(3):
        record(tmp_path, resume=bool(number))
    expected, parsed = describe(create_trial(tmp_path)), []
    monkeypatch.setattr(saved_steps, "MAX_HELD_BYTES", 100)
    monkeypatch.setattr(
        saved_steps,
        "parse_summary",
        lambda data: parsed.append(data) or summary.parse_summary(data),
    )
    trial = create_trial(tmp_path)
    assert len(parsed) == 1 and describe(trial) == expected
