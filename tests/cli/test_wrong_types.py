"""A stranger's small JSON files, with each field of each wrong type, crash no command."""

import json
import shutil

import numpy as np
import pytest

from smdebug_lite.cli import main
from smdebug_lite.storage import layout
from smdebug_lite.storage.vitals import incident_key
from smdebug_lite.trials import create_trial
from tests.diagnosis.runs import Run

WRONG = ["x", None, [1, "a"], {"a": [1]}, 1.5, 10**400]
INCIDENT, ATTEMPT = incident_key(0, 2, "worker_0"), layout.attempt_file(0, "worker_0")


@pytest.fixture
def run(tmp_path):
    job = Run(tmp_path / "run").train(np.array([3, 2, np.nan]))
    job.worker.step(0, {"weight": [1.0]})
    job.incident("non_finite", 2, "forward", where="fc", began_here=True).worker.close()
    return job.path


def spoil(path, name, value):
    path.write_text(json.dumps({**json.loads(path.read_text()), name: value}))


def assert_no_crash(capsys, case, *command):
    main([str(word) for word in command])
    assert "Error" not in "".join(capsys.readouterr()), case


@pytest.mark.parametrize("key", [INCIDENT, ATTEMPT])
def test_each_field(run, key, capsys):
    original = (run / key).read_text()
    for name in json.loads(original):
        for value in WRONG:
            spoil(run / key, name, value)
            assert_no_crash(capsys, (name, value), "check", run)
            (run / key).write_text(original)


@pytest.mark.parametrize(
    ("key", "name", "value"),
    [(ATTEMPT, "number", "x"), (ATTEMPT, "start_us", None), (INCIDENT, "saved", 5)],
)
def test_the_file_is_named_and_the_rest_is_read(run, key, name, value, capsys):
    spoil(run / key, name, value)
    for command in (["report", run, "-o", run / "a.html"], ["diff", run, run], ["ls", run]):
        assert_no_crash(capsys, command, *command)
    assert main(["verify", str(run)]) == 1 and f"{key} is damaged" in capsys.readouterr().out


def test_names_in_a_collection_that_are_no_text(run, tmp_path, warned):
    path = shutil.copytree(run, tmp_path / "b") / layout.collections_file("worker_0")
    content = json.loads(path.read_text())
    next(iter(content["collections"].values()))["tensor_names"] = ["a", 1]
    path.write_text(json.dumps(content))
    assert create_trial(tmp_path / "b").collections() == {} and "is damaged" in warned[0]
