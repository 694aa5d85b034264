from pathlib import Path

import numpy as np
import pytest

from smdebug_lite import exceptions as errors
from smdebug_lite import modes
from smdebug_lite.storage.file_io import FileReader, FileWriter
from smdebug_lite.trials import create_trial
from tests.expected import load_expected


@pytest.fixture
def written(tmp_path):
    with FileWriter(trial_dir=tmp_path, worker="algo-1", step=20, verbose=True) as writer:
        writer.write_tensor(tdata=np.eye(2), tname="foo", mode=modes.TRAIN, mode_step=4)
        writer.write_tensor(7, "scalar/x", timestamp=1600000000.25)
        writer.write_tensor(8, "unlisted", write_index=False)
    return Path(writer.name())


def test_what_is_written_is_read(tmp_path, written):
    assert written == tmp_path / "events/000000000020/000000000020_algo-1.tfevents"
    with FileReader(written) as reader:
        got = [(n, s, v.tolist(), m, ms) for n, s, v, m, ms in reader.read_tensors()]
    assert got == [
        ("foo", 20, [[1, 0], [0, 1]], modes.TRAIN, 4),
        ("scalar/x", 20, [7], modes.TRAIN, 4),
        ("unlisted", 20, [8], modes.TRAIN, 4),
    ]
    assert list(reader.read_events(regex_list=["^scalar"])) == [
        {"timestamp": 1600000000.25, "step": 20, "name": "scalar/x", "value": 7}
    ]
    trial = create_trial(tmp_path)
    assert (trial.tensor_names(), trial.workers()) == (["foo", "scalar/x"], ["algo-1"])
    assert trial.tensor("scalar/x").value(4, modes.TRAIN) == 7


def test_nothing_shows_before_close(tmp_path):
    writer = FileWriter(tmp_path)
    writer.write_tensor(1, "x")
    writer.flush()
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".tmp"]
    writer.close()
    writer.close()
    assert create_trial(tmp_path).tensor("x").values() == {0: 1}
    with pytest.raises(errors.SMDebugRuntimeError, match="is closed"):
        writer.write_tensor(2, "x")
    with pytest.raises(errors.SMDebugRuntimeError, match="never overwritten"):
        FileWriter(tmp_path)


def test_wrong_arguments(tmp_path):
    for options in ({"worker": "../w"}, {"worker": 0}, {"worker": ".w"}, {"step": -1}):
        with pytest.raises(errors.SMDebugValueError, match=next(iter(options))):
            FileWriter(tmp_path, **options)
    with FileWriter(tmp_path) as writer:
        writer.write_tensor(1, "x")
        with pytest.raises(errors.SMDebugTypeError, match="and then its name"):
            writer.write_tensor("x", np.ones(2))
        with pytest.raises(errors.SMDebugTypeError, match="Cannot save a NoneType"):
            writer.write_tensor(None, "y", mode=modes.EVAL)
        with pytest.raises(errors.SMDebugValueError, match="timestamp"):
            writer.write_tensor(1, "y", mode=modes.EVAL, timestamp="noon")
    assert create_trial(tmp_path).mode(0) is modes.GLOBAL
    with pytest.raises(errors.SMDebugFileNotFoundError, match="create_trial"):
        FileReader(tmp_path)


def test_damage_is_named(written, warned):
    data = written.read_bytes()
    written.write_bytes(data[:-1])
    assert [tensor[0] for tensor in FileReader(written).read_tensors()] == ["foo", "scalar/x"]
    assert len(warned) == 1 and f"{written} is cut off" in warned[0]
    written.write_bytes(data.replace(b"foo", b"fob"))
    with pytest.raises(errors.DamagedRecord, match=r"byte 0 of .*algo-1.* fails its checksum"):
        list(FileReader(written).read_tensors())


@pytest.mark.parametrize("name", ["keras_fit", "pytorch_save_all"])
def test_smdebugs_tensor_files(smdebug_run, name):
    run = smdebug_run(name)
    got = {
        (tag, step): (mode.name, mode_step, list(value.shape), value.reshape(-1)[:6].tolist())
        for path in run.glob("events/*/*")
        for tag, step, value, mode, mode_step in FileReader(path).read_tensors()
    }
    assert got == {
        (tag, r["step"]): (r["mode"], r["mode_step"], r["shape"], r["value"]["head"])
        for tag, tensor in load_expected(run)["tensors"].items()
        for r in tensor["records"]
    }


def test_smdebugs_tensorboard_files(smdebug_run):
    paths = sorted(smdebug_run("keras_fit").glob("tensorboard/*/*"))
    events = [
        event for path in paths for event in FileReader(path).read_events(regex_list=["scalar"])
    ]
    got = sorted((event["name"], event["value"], event["timestamp"]) for event in events)
    assert got == [("scalar/after", 7, 1600000100.5), ("scalar/before", 1.5, 1600000000.25)]
    assert not any(list(FileReader(path).read_tensors()) for path in paths)
