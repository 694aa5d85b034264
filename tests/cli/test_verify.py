"""`verify` names each damaged file, and nothing else."""

import json

import numpy as np
import pytest

from smdebug_lite import SaveConfig
from smdebug_lite.cli import main
from smdebug_lite.storage import layout
from tests.capture.toy_hook import ToyHook
from tests.trials.runs import flip


@pytest.fixture
def run(tmp_path):
    every = SaveConfig(save_interval=1)
    with ToyHook(tmp_path, export_tensorboard=True, save_config=every, save_all=True) as hook:
        for step in range(3):
            hook.run(w=np.arange(30_000.0), g=np.ones(2))
            hook.save_scalar("x", step)
    return tmp_path


@pytest.fixture
def verdict(capsys):
    def of(run):
        status = main(["verify", str(run), "--json"])
        content = json.loads(capsys.readouterr().out)
        assert status == bool(content["damaged"])
        return content

    return of


def test_a_sound_run(run, verdict, capsys):
    files = [path for path in run.rglob("*") if path.is_file()]
    content = verdict(run)
    assert (content["files"], content["bytes"]) == (
        len(files),
        sum(p.stat().st_size for p in files),
    )
    assert (content["damaged"], content["unfinished"], content["foreign"]) == ({}, [], [])
    assert main(["verify", str(run)]) == 0 and "none damaged" in capsys.readouterr().out
    assert main(["verify", str(run / "missing")]) == 2


def test_any_flipped_bit_in_a_file_with_checksums_is_named(run, verdict):
    checked = (layout.EVENTS, layout.INDEX, layout.SERIES, layout.SUMMARY, layout.TENSORBOARD)
    for path in (path for top in checked for path in (run / top).rglob("*") if path.is_file()):
        size = path.stat().st_size
        for position in {0, 9, 13, size // 2, size - 20, size - 3}:
            flip(path, position, mask=1)
            assert list(verdict(run)["damaged"]) == [str(path.relative_to(run))], position
            flip(path, position, mask=1)


def test_any_file_that_is_cut_off_is_named(run, verdict):
    for path in [path for path in run.rglob("*") if path.is_file() and path.stat().st_size]:
        original, key = path.read_bytes(), str(path.relative_to(run))
        path.write_bytes(original[:-5])
        content = verdict(run)
        # TensorBoard's files do not say whose they are, and so whether their job was killed.
        assert list(content["unfinished" if "tensorboard" in key else "damaged"]) == [key]
        path.write_bytes(original)


def test_it_names_the_tensor_and_missing_files(run, verdict):
    first, second, third = (
        layout.event_file(0, "worker_0"),
        layout.event_file(1, "worker_0"),
        layout.index_file(2, "worker_0"),
    )
    flip(run / first, 5000)
    (run / second).unlink()
    (run / third).unlink()
    damaged = verdict(run)["damaged"]
    assert damaged.pop(first).endswith("fails its checksum, which affects 'w'")
    assert damaged == {second: "it is missing", third: "it is missing"}


def test_foreign_and_unfinished_files_are_no_damage(run, verdict):
    foreign = [".DS_Store", "index/000000000/.DS_Store", layout.index_file(1, "worker_0") + "~"]
    unfinished = [layout.event_file(2, "worker_0") + layout.GROWING]
    for key in foreign + unfinished:
        (run / key).write_bytes(b"\0\xff")
    content = verdict(run)
    assert (content["damaged"], content["foreign"], content["unfinished"]) == (
        {},
        foreign,
        unfinished,
    )


@pytest.mark.parametrize("name", ["pytorch_save_all", "keras_fit", "pytorch_profiler"])
def test_smdebugs_runs_pass_with_a_caveat(smdebug_run, verdict, name):
    content = verdict(run := smdebug_run(name))
    assert content["damaged"] == {}
    assert content["unsealed_steps"] == len(list(run.glob("index/*/*.json")))
