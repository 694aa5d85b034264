"""Which processes may write to a folder: a job's own ranks and restarts, and nobody else."""

import json
from pathlib import Path

import pytest

from smdebug_lite import SaveConfig, modes
from smdebug_lite.core.vitals import STEP_LAYOUT, StepVitals
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Launch, birth_us, read_attempts
from smdebug_lite.storage.run_folder import FolderTaken, begin_attempt, plan_attempt
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.vitals import VitalsWriter, pack
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import ToyHook
from tests.distributed.launch import finish, start_ranks

RANK = Path(__file__).with_name("plain_rank.py")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def starts(folder):
    return [(a.number, a.rank, a.first_step) for a in read_attempts(LocalStore(str(folder)))]


def test_an_unrelated_job_is_refused_on_every_rank_and_told_the_way_out(tmp_path):
    port = {"MASTER_PORT": 29500}
    finish(start_ranks(tmp_path, RANK, 3, "out=run", env=port))
    before = contents(tmp_path / "run")
    for code, _, err in finish(start_ranks(tmp_path, RANK, 3, "out=run", ranks=3, env=port)):
        assert code == 1 and "Choose a new folder, or continue that run with resume=True" in err
    assert contents(tmp_path / "run") == before

    ended = finish(start_ranks(tmp_path, RANK, 2, "out=run", "resume=1", ranks=3))
    assert [out for _, out, _ in ended] == ["4\n"] * 3
    assert starts(tmp_path / "run") == [(0, 0, 0), (0, 1, 0), (1, 0, 3), (1, 1, 3), (1, 2, 3)]
    losses = create_trial(tmp_path / "run").tensor("loss").values()
    assert losses == {0: 0, 1: 1, 2: 2, 3: 0, 4: 1}


def test_ranks_find_one_default_folder_and_the_next_job_another(tmp_path):
    for _ in range(2):
        finish(start_ranks(tmp_path, RANK, 1, env={"MASTER_PORT": 29500}))
    runs = list((tmp_path / "smdebug_runs").glob("*-train*"))
    assert [starts(run) for run in runs] == [[(0, 0, 0), (0, 1, 0)]] * 2


def earlier_job(folder, ended=False, **changes):
    """Two ranks of a job on another machine, which began before this process did."""
    store = LocalStore(str(folder))
    for rank in range(2):
        attempt = {"number": 0, "worker": f"worker_{rank}", "machine": "other", "pid": 1}
        attempt |= {"process_birth": 1.0, "start_us": int(birth_us()) - 60_000_000, "rank": rank}
        attempt |= {"world_size": 2, "job": "id", "launcher": f"agent {rank}", "next_step": 7}
        attempt |= {"end_us": attempt["start_us"] + 1 if ended else None, **changes}
        store.put(layout.attempt_file(0, f"worker_{rank}"), json.dumps(attempt).encode())
    if ended:
        store.put(layout.END_MARKER, b"")
    return store


@pytest.mark.parametrize(
    ("launch", "ended", "continues"),
    [
        (Launch(1, 2, "id", "agent 1", restart=1), False, True),
        (Launch(1, 2, "id", "agent 0"), False, True),  # Ranks were dealt anew, with no failure.
        (Launch(1, 2, "id", "agent 1", restart=1), True, True),  # Its hooks closed as it crashed.
        (Launch(2, 3, "id", "new agent", elastic=True), False, True),
        (Launch(2, 3, "id", "new agent", elastic=True), True, False),
        (Launch(1, 2, "id", "new agent", restart=1), False, False),  # Refused, and started again.
        (Launch(1, 2, "other id", "new agent", elastic=True), False, False),
        (Launch(2, 3, "id"), False, False),
    ],
)
def test_only_torchruns_own_restart_continues_by_itself(tmp_path, launch, ended, continues):
    store, worker = earlier_job(tmp_path, ended), f"worker_{launch.rank}"
    if continues:
        attempt = begin_attempt(store, worker, False, False, launch)
        assert (attempt.number, attempt.first_step) == (1, 7)
    else:
        with pytest.raises(FolderTaken, match="resume=True"):
            begin_attempt(store, worker, False, False, launch)


@pytest.mark.parametrize(("restart", "number"), [(0, 0), (1, 1)])
def test_a_late_host_joins_its_own_start_and_no_earlier_one(tmp_path, restart, number):
    store = earlier_job(tmp_path)
    store.remove(layout.attempt_file(0, "worker_1"))
    launch = Launch(1, 2, "id", "agent 1", restart, elastic=True)
    assert plan_attempt(store, "worker_1", False, False, launch).number == number


def test_an_attempt_without_the_newer_fields_is_read(tmp_path):
    old = {"number": 0, "worker": "worker_0", "machine": "m", "pid": 1, "process_birth": None}
    store = LocalStore(str(tmp_path))
    store.put(layout.attempt_file(0, "worker_0"), json.dumps({**old, "start_us": 5}).encode())
    assert [(a.start_us, a.world_size, a.signal) for a in read_attempts(store)] == [(5, 1, "")]


def test_a_rank_whose_host_lacks_the_folder_trains_on(tmp_path, monkeypatch, warned):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    (tmp_path / "file").touch()
    with ToyHook(tmp_path / "file/run") as hook:
        hook.run(2, loss=1)
    assert len(warned) == 1 and "Rank 1 records nothing" in warned[0]


def write_vitals(store, attempt, first_global_step, steps):
    rows = [(first_global_step + n, step, 0, StepVitals(attempt)) for n, step in enumerate(steps)]
    VitalsWriter(store, attempt, "worker_0").write({STEP_LAYOUT: pack(STEP_LAYOUT, rows)})


def test_a_resume_counts_past_vitals_that_a_killed_job_had_not_noted(tmp_path):
    store = earlier_job(tmp_path)
    write_vitals(store, 0, 0, range(12))
    attempt = begin_attempt(store, "worker_0", True, True)
    assert (attempt.first_step, attempt.first_mode_steps) == (12, {"TRAIN": 12})


def test_steps_that_are_repeated_from_a_checkpoint_are_read_from_the_latest(tmp_path):
    for attempt, steps in enumerate((range(5), range(3, 6))):
        with ToyHook(tmp_path, resume=True, save_config=SaveConfig(save_interval=1)) as hook:
            hook.set_mode(modes.TRAIN)
            hook.set_step(steps[0])
            write_vitals(LocalStore(str(tmp_path)), attempt, hook.step + 1, steps)
            hook.run(len(steps), loss=attempt)
    trial, expected = create_trial(tmp_path), dict(enumerate([0, 0, 0, 1, 1, 1]))
    assert trial.tensor("loss").values(modes.TRAIN) == expected
    assert dict(zip(trial.vitals().steps, trial.vitals()["loss"], strict=True)) == expected
    assert len(trial.vitals()) == 6 and trial.steps() == list(range(8))
