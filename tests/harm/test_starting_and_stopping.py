"""Schedulers, folders that cannot be written, and what a stop leaves behind."""

import os
import subprocess
import sys
import textwrap

import pytest

from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial
from tests.auto import jobs
from tests.capture.toy_hook import ToyHook
from tests.distributed.launch import free_port
from tests.faults.forks import PRIVATE_MOUNTS, can_mount
from tests.scripts import ROOT

TOY = "from tests.capture.toy_hook import ToyHook\nToyHook('run').run(2, loss=1.0)"
TASK = """
    import os, sys
    task = int(os.environ["SLURM_PROCID"])
    model = network()
    if sys.argv[1] == "joined":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[2], GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", rank=task, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
    train(model, 30, nan_at=20 if task else None)
"""
needs_mounts = pytest.mark.skipif(not can_mount(), reason="needs `unshare --map-root-user --mount`")


def in_own_mounts(folder, commands):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHON": sys.executable}
    variables["XDG_CACHE_HOME"] = str(folder / "cache")
    command = [*PRIVATE_MOUNTS, "sh", "-ec", textwrap.dedent(commands)]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_a_requeued_job_continues_its_run_and_another_is_refused(tmp_path):
    jobs.write_script(tmp_path, TOY)
    starts = (jobs.start_python(tmp_path, "train.py", env={"SLURM_JOB_ID": id}) for id in "778")
    first, second, other = map(jobs.finish, starts)
    assert (first[0], second[0], other[0]) == (0, 0, 1) and "already holds a run" in other[2]
    assert [a.first_step for a in read_attempts(LocalStore(str(tmp_path / "run")))] == [0, 2]


@pytest.mark.parametrize("how", ["joined", "apart"])
def test_sruns_tasks_share_a_run_only_if_they_train_together(tmp_path, how):
    jobs.write_script(tmp_path, jobs.TRAINING, TASK)
    port, job = str(free_port()), {"SLURM_JOB_ID": "4711", "SLURM_NTASKS": "2"}
    tasks = [
        jobs.start_run(tmp_path, "train.py", how, port, env={**job, "SLURM_PROCID": task})
        for task in "01"
    ]
    (code, _, first), (other_code, _, second) = map(jobs.finish, tasks)
    assert (code, other_code, len(jobs.runs_in(tmp_path))) == (0, 0, 1 if how == "joined" else 2)
    if how == "joined":
        assert "in input batch on worker_1." in first and "smdebug_lite" not in second
    else:
        assert "No issues found in 30 steps" in first and "Verdict after 30 steps" in second


@needs_mounts
def test_a_read_only_working_folder_does_not_keep_the_script_from_running(tmp_path):
    jobs.write_script(tmp_path, jobs.TRAINING, "train(network(), 3); print('trained')")
    commands = """
        mkdir work; mount -t tmpfs -o ro tmpfs work; cd work
        $PYTHON -m smdebug_lite run ../train.py
    """
    done = in_own_mounts(tmp_path, commands)
    (run,) = tmp_path.glob("cache/smdebug_lite/runs/2*")
    assert (done.returncode, done.stdout) == (0, "trained\n") and str(run) in done.stderr
    assert len(create_trial(run).vitals()) == 3


@needs_mounts
def test_saves_leave_the_disk_room_for_a_checkpoint(tmp_path):
    source = """
        import numpy as np
        from smdebug_lite import SaveConfig
        from tests.capture.toy_hook import ToyHook

        options = {"save_config": SaveConfig(save_interval=1), "include_collections": ["weights"]}
        with ToyHook("disk/run", export_tensorboard=True, **options) as hook:
            hook.run(200, w=np.ones(1 << 16, "f"))
        with open("disk/checkpoint", "wb") as file:
            file.write(bytes(1_700_000))
    """
    jobs.write_script(tmp_path, source)
    done = in_own_mounts(
        tmp_path, "mkdir disk; mount -t tmpfs -o size=20m tmpfs disk; $PYTHON train.py"
    )
    assert done.returncode == 0 and "last 2 MiB are left to the job" in done.stderr


def test_a_stop_fails_the_job_before_the_update_can_spoil_a_checkpoint(tmp_path):
    source = """
        model = network()
        train(model, 8, nan_at=7, after_step=lambda _: torch.save(model.state_dict(), "last.pt"))
        print("deployed")
    """
    jobs.write_script(tmp_path, jobs.TRAINING, source)
    code, out, err = jobs.finish(jobs.start_run(tmp_path, "--stop-on", "any", "train.py"))
    assert (code, out) == (3, "") and "NonFiniteOrigin at step 7" in err

    import torch

    assert all(weight.isfinite().all() for weight in torch.load(tmp_path / "last.pt").values())


def test_a_verdict_that_takes_long_follows_the_jobs_exit(tmp_path):
    source = """
        import atexit, os, signal
        import psutil, smdebug_lite

        atexit.register(lambda: (print("exits", file=os.sys.stderr), follower.resume()))
        hook = smdebug_lite.watch(model := network())
        (follower,) = psutil.Process().children()
        follower.suspend()
        train(model, 10, nan_at=5)
    """
    jobs.write_script(tmp_path, jobs.TRAINING, source)
    code, _, err = jobs.finish(jobs.start_python(tmp_path, "train.py"))
    assert code == 0 and err.index("exits") < err.index("Verdict after 10 steps: NonFiniteOrigin")
    assert err.count("The batch holds NaN") == 1


def test_detailed_profiling_leaves_the_environment_as_it_was(tmp_path, monkeypatch):
    import smdebug_lite.pytorch as smd

    config, (network, train) = tmp_path / "profiler.json", jobs.training()
    window = '"DetailedProfilingConfig": "{\\"StartStep\\": 1, \\"NumSteps\\": 1}"'
    config.write_text(f'{{"ProfilingParameters": {{{window}}}}}')
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(config))
    before = dict(os.environ)
    with smd.Hook(tmp_path / "run") as hook:
        hook.register_module(model := network())
        train(model, 3)
    assert dict(os.environ).get("KINETO_LOG_LEVEL") == before.get("KINETO_LOG_LEVEL")
    assert list(tmp_path.rglob("*trace.json.gz"))


@pytest.mark.parametrize("cap", [2_000, 5_000, 50_000])
def test_no_timeline_file_passes_its_cap(tmp_path, monkeypatch, cap):
    config = tmp_path / "profiler.json"
    config.write_text(f'{{"ProfilingParameters": {{"RotateMaxFileSizeInBytes": {cap}}}}}')
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(config))
    with ToyHook(tmp_path / "run") as hook:
        for step in range(400):
            hook.run(loss=1.0)
            with hook.span("é" * (step % 60)):
                pass
    sizes = [path.stat().st_size for path in tmp_path.glob("run/framework/pevents/*/*.json")]
    assert len(sizes) > 2 and cap / 2 < max(sizes) <= cap
