"""SIGTERM and Ctrl-C lose nothing, and end the job as they would without us."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from smdebug_lite.capture import sigterm
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial
from tests.faults.forks import ROOT, Job
from tests.faults.size import LONG, MARK, long_form_only, seeds
from tests.faults.truth import read_whole, scalars, steps_of

pytestmark = [MARK, pytest.mark.skipif(not sigterm.is_supported(), reason="needs Linux with glibc")]
TERM, INT = signal.SIGTERM, signal.SIGINT
NAMES = {TERM: "SIGTERM", INT: "Ctrl-C"}


def assert_nothing_lost(job, folder, how, number, done=None):
    """`done` are the steps that had ended when the signal was sent; by default, all that did."""
    assert job.wait() == -number, job.errors()
    run, done = folder / "disk/run", done or job.said("done")
    trial = read_whole(run, steps_of(job), unfinished=range(done[-1] + 1, 10**9))
    assert trial.steps()[: len(done)] == done
    assert [point.step for point in scalars(trial)][: len(done)] == done
    if how == "watch":
        assert trial.vitals().global_steps.tolist()[: len(done)] == done
    (attempt,) = read_attempts(LocalStore(str(run)))
    assert (attempt.signal, bool(attempt.end_us)) == (
        ("SIGTERM", False) if number == TERM else ("", True)
    )
    assert not trial.faults() and (number == INT or "Traceback" not in job.errors())
    return len(done)


def signal_at_random(job, chance, number, send):
    job.until_said("done", chance.randint(1, 20))
    time.sleep(0.02 * chance.random())
    done = job.said("done")
    for _ in range(chance.choice([1, 2]) if number == TERM else 1):  # `timeout` sends two.
        send(job.pid, number)
    return done


@pytest.mark.parametrize("seed", seeds(1, 10))
@pytest.mark.parametrize("number", NAMES, ids=NAMES.get)
@pytest.mark.parametrize("how", ["hook", "watch"])
def test_a_signal_at_a_random_moment(torch_jobs, tmp_path, count, how, number, seed):
    job = torch_jobs.start(tmp_path, "train", how=how, pause=0.002)
    done = signal_at_random(job, random.Random(f"{how} {seed}"), number, os.kill)
    count(NAMES[number], jobs=1, steps_kept=assert_nothing_lost(job, tmp_path, how, number, done))


@pytest.mark.parametrize("seed", seeds(1, 2))
@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("watch", TERM),
        *(pytest.param(*case, marks=long_form_only) for case in [("watch", INT), ("hook", INT)]),
        pytest.param("hook", TERM, marks=long_form_only),
    ],
)
def test_a_signal_during_fit(keras_jobs, tmp_path, count, how, number, seed):
    job = keras_jobs.start(tmp_path, "train", how=how, stuck_after=None if seed % 2 else 30)
    if not seed % 2:
        job.until_said("stuck")
    done = signal_at_random(job, random.Random(seed), number, os.kill)
    count(NAMES[number], jobs=1, steps_kept=assert_nothing_lost(job, tmp_path, how, number, done))


@long_form_only
@pytest.mark.parametrize("number", NAMES, ids=NAMES.get)
@pytest.mark.parametrize("module", ["jobs", "keras_jobs"])
def test_a_signal_under_run(tmp_path, count, module, number):
    pause = ", pause=0.002" * (module == "jobs")
    (tmp_path / "train.py").write_text(f"from tests.faults.{module} import *; train('bare'{pause})")
    command = [sys.executable, "-m", "smdebug_lite", "run", "--out", "run", "train.py"]
    with open(tmp_path / "job.out", "w") as out, open(tmp_path / "job.err", "w") as err:
        variables = {**os.environ, "PYTHONPATH": str(ROOT)}
        process = subprocess.Popen(
            command, cwd=tmp_path, env=variables, stdout=out, stderr=err, start_new_session=True
        )
    job = Job(None, process.pid, tmp_path / "job")
    job.poll = process.poll
    try:
        job.until_said("done", 20)
        done = len(job.said("done"))
        (os.kill if number == TERM else os.killpg)(process.pid, number)
        assert process.wait(180) == -number, job.errors()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    # `run` finds a PyTorch model at its first update.
    assert len(create_trial(tmp_path / "run").vitals()) >= done - (module == "jobs")
    assert "may be missing" not in job.errors()
    count(NAMES[number], jobs=1, steps_kept=done)


@pytest.mark.parametrize(
    ("how", "where"), [("watch", "c"), ("hook", "thread"), ("hook", "collective")]
)
def test_sigterm_while_the_main_thread_is_stuck(torch_jobs, tmp_path, count, how, where):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    job = torch_jobs.start(tmp_path, "stuck", loopback, how=how, where=where)
    peer = where == "collective" and torch_jobs.start(tmp_path, "absent_peer", loopback)
    job.until_said("stuck")
    job.send(TERM)
    count("SIGTERM", jobs=1, steps_kept=assert_nothing_lost(job, tmp_path, how, TERM))
    if peer:
        peer.send(signal.SIGKILL)


def test_sigterm_ends_a_job_whose_disk_hangs(torch_jobs, shim, tmp_path):
    if not shim:
        pytest.skip("needs a C compiler")
    job = torch_jobs.start(tmp_path, "stuck", how="hook", where="disk")
    job.until_said("stuck")
    job.send(TERM)
    assert job.wait() == -TERM
    read_whole(tmp_path / "disk/run", steps_of(job))


@pytest.mark.parametrize("switch", ["", "false"])
def test_children_end_as_without_us(torch_jobs, tmp_path, switch):
    job = torch_jobs.run(tmp_path, "terminates_children", env={"SMDEBUG_SIGTERM": switch})
    assert job.said("children") == [[-TERM] * 10] and job.said("worker") == [0]
    assert job.said("caught") == [not switch, False]  # With the hook open, and closed.


def test_sigterm_for_the_whole_group_is_not_taken_for_a_crash(torch_jobs, tmp_path):
    job = torch_jobs.start(tmp_path, "with_workers", how="watch")
    done = signal_at_random(job, random.Random(0), TERM, os.killpg)
    assert job.wait() == -TERM
    trial = create_trial(tmp_path / "disk/run")
    assert trial.steps()[: len(done)] == done
    assert "crash" not in [incident.kind for incident in trial.incidents()]


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_scripts_own_handler_works_as_without_us(torch_jobs, tmp_path, when):
    job = torch_jobs.run(tmp_path, "own_handler", when=when)
    assert job.said("found") == [repr(signal.SIG_DFL)]
    assert read_whole(tmp_path / "disk/run", steps_of(job)).steps() == list(range(6))
    assert (tmp_path / "disk/run" / layout.END_MARKER).exists()


@pytest.mark.parametrize("chain", [False, True])
def test_the_scripts_own_faulthandler_outlasts_the_hook(torch_jobs, tmp_path, chain):
    job = torch_jobs.start(tmp_path, "dumps_stacks", chain=chain)
    assert job.wait() == -TERM * chain and "in dumps_stacks" in job.errors()


def test_nothing_is_lost_once_the_script_has_put_the_default_back(torch_jobs, tmp_path):
    assert_nothing_lost(torch_jobs.start(tmp_path, "handler_for_a_while"), tmp_path, "hook", TERM)


@pytest.mark.parametrize("how", ["hook", "watch"])
def test_ctrl_c_anywhere_in_our_code(torch_jobs, tmp_path, count, how):
    cases = 200 if LONG else 16
    job = torch_jobs.run(
        tmp_path, "interrupted_everywhere", how=how, seed=seeds(1, 1)[0], cases=cases
    )
    (out,), without_row = tmp_path.glob("*.out"), 0
    for text in out.read_text().split('{"case": ')[3:]:
        head, *rest = text.splitlines()
        run, lines = tmp_path / f"case{head[:-1]}/disk/run", list(map(json.loads, rest))
        truth = dict(line["tensors"] for line in lines if "tensors" in line)
        done = [line["done"] for line in lines if "done" in line]
        where = [line["interrupted"] for line in lines if "interrupted" in line]
        unfinished = set(range(9)) - set(done)
        if len(truth) < sum(
            "tensors" in line for line in lines
        ):  # For `watch`, one step in two tries.
            unfinished.add(2)
            del truth[2]
        try:
            trial = read_whole(run, truth, unfinished)
            assert set(done) <= set(trial.steps()) & {point.step for point in scalars(trial)}
            rows = trial.vitals().global_steps.tolist() if how == "watch" else done
            assert len(set(rows)) == len(rows) and len(set(done) - set(rows)) <= 1
            without_row += bool(set(done) - set(rows))
            assert (run / layout.END_MARKER).exists() and not trial.faults()
        except Exception as error:
            raise AssertionError(f"{run} was interrupted at {where}") from error
        count(
            "Ctrl-C at a random point in the package's code", runs=len(where), steps_kept=len(done)
        )
    # A row of vitals is lost if Ctrl-C lands in the few calls that hand it over.
    count("Ctrl-C at a random point in the package's code", rows_of_vitals_lost=without_row)
    assert len(job.said("interrupted")) > cases / 2 and without_row <= 1 + cases // 40
