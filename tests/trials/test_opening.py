"""Wrong paths, runs that have yet to begin, and runs from a later release."""

import json
import threading
from pathlib import Path

import pytest

from smdebug_lite import exceptions as errors
from smdebug_lite.storage.run_folder import begin_attempt
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import StepState, create_trial
from tests.trials.runs import Worker


def refusal(path, **options):
    with pytest.raises(errors.SMDebugFileNotFoundError) as caught:
        create_trial(path, **options)
    return str(caught.value)


def test_a_wrong_path_names_the_closest_runs(tmp_path):
    for name in ("bert", "gpt", "resnet", "vit"):
        Worker(tmp_path / "runs" / name).close()
    for wrong in ("runs/resent", "run/resnet", "resnet"):
        message = refusal(tmp_path / wrong)
        assert f"no such folder. Closest runs: {tmp_path}/runs/resnet" in message
        assert "wait=60" in message
    assert f"Closest runs: {tmp_path}/runs/" in refusal(tmp_path / "runs")
    assert f"inside the run {tmp_path}/runs/gpt." in refusal(tmp_path / "runs/gpt/collections")
    assert "Closest" not in refusal(tmp_path / "data/2020/a")
    for taken in ("runs", "runs/gpt/collections", "runs/gpt/run.json"):
        assert "yet to start" not in refusal(tmp_path / taken)
    assert "it is a file" in refusal(tmp_path / "runs/gpt/run.json")


def test_with_no_run_nearby_it_names_folders(tmp_path):
    (tmp_path / "output").mkdir()
    assert f"Closest folders: {tmp_path}/output." in refusal(tmp_path / "outptu")
    assert "Closest" not in refusal(tmp_path / "zzz")
    assert "nothing was recorded" in refusal(tmp_path / "output")
    (tmp_path / "output/framework").mkdir()
    assert "profiler=True" in refusal(tmp_path / "output")


def test_what_is_no_local_path():
    with pytest.raises(errors.SMDebugNotImplementedError, match="only remote kind is s3://"):
        create_trial("gs://bucket/run")
    with pytest.raises(errors.SMDebugValueError, match="lost a slash"):
        create_trial(Path("s3://bucket/run"))
    for wrong in (None, "", 3):
        with pytest.raises(errors.SMDebugTypeError, match="a folder's path"):
            create_trial(wrong)


def test_waits_for_a_run_only_when_asked(tmp_path):
    assert "Waited 0.1 s" in refusal(tmp_path / "a", wait=0.1)
    starter = threading.Timer(0.2, Worker, [tmp_path / "a"])
    starter.start()
    assert create_trial(tmp_path / "a", wait=60).steps() == []
    starter.join()


def test_a_run_that_has_only_begun_is_empty(tmp_path, warned):
    begin_attempt(LocalStore(str(tmp_path)), "worker_0", alone=True, resume=False)
    trial = create_trial(tmp_path)
    assert trial.steps() == trial.tensor_names() == trial.modes() == trial.workers() == []
    assert (trial.collections(), trial.last_complete_step, trial.loaded_all_steps) == (
        {},
        -1,
        False,
    )
    assert trial.has_passed_step(0) is StepState.NOT_YET_AVAILABLE
    with pytest.raises(errors.TensorUnavailable, match=r"so far\. It holds none"):
        trial.tensor("loss")
    assert warned == []


def test_profiler_gives_the_profilers_trial(smdebug_run):
    run = smdebug_run("pytorch_profiler")
    for wait in (0, 5):
        trial = create_trial(run, profiler=True, wait=wait)
        assert (trial.name, trial.job_finished()) == ("pytorch_profiler", True)


def test_a_later_format_is_refused(tmp_path):
    worker = Worker(tmp_path)
    trial = create_trial(tmp_path)
    worker.step(0, format_version=2)
    for _ in range(2):
        with pytest.raises(errors.SMDebugNotImplementedError, match=r"version 2.*Upgrade"):
            trial.steps()
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 7}))
    with pytest.raises(errors.SMDebugNotImplementedError, match="version 7"):
        create_trial(tmp_path)
