"""Real jobs of several gloo ranks on loopback: under torchrun, or as plain processes."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests.scripts import ROOT

PATIENCE_SECONDS = 300
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_torchrun(folder, source, *args, ranks=2, options=(), through_run=None, env=None):
    """Start `source`, a script's text or path. `through_run` lists the options of `run`."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, *options]
    return _start(folder, [*command, *_program(folder, source, args, through_run)], env)


def torchrun(folder, source, *args, status=0, **options):
    """Run a job to its end, check torchrun's exit status, and return (stdout, stderr)."""
    ((code, out, err),) = finish([start_torchrun(folder, source, *args, **options)])
    assert code == status, err
    return out, err


def start_ranks(folder, source, *args, ranks=2, through_run=None, env=None):
    """Start a process for each rank, with no launcher that would end one when another dies."""
    command = _program(folder, source, args, through_run)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    places = ({"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks))
    return [_start(folder, command, {**job, **place, **(env or {})}) for place in places]


def finish(processes):
    """Wait for all, and return each one's (status, stdout, stderr). None is left running."""
    try:
        for process in processes:
            process.wait(PATIENCE_SECONDS)
    finally:
        for process in processes:
            kill(process)
    return [(p.returncode, *(path.read_text() for path in p.logs)) for p in processes]


def kill(process):
    """End a process that was started here, and all that it has started."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


def wait_until(condition, processes):
    """Wait for a condition, which the job has to bring about before it ends."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline or all(p.poll() is not None for p in processes):
            for process in processes:
                kill(process)
            assert condition(), finish(processes)
        time.sleep(0.05)


def _program(folder, source, args, through_run):
    script = source
    if isinstance(source, str):
        script = Path(folder) / "train.py"
        script.write_text(textwrap.dedent(source))
    run = [] if through_run is None else ["-m", "smdebug_lite", "run", *through_run]
    return [*run, script, *args]


def _start(folder, arguments, env):
    variables = {**os.environ, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, **_LOOPBACK, **(env or {})}
    # Files, since a rank whose pipe nobody reads would hold up the others.
    number = len(list(Path(folder).glob("process_*.out")))
    logs = [Path(folder) / f"process_{number}.{kind}" for kind in ("out", "err")]
    with logs[0].open("w") as out, logs[1].open("w") as err:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env={name: str(value) for name, value in variables.items()},
            stdout=out,
            stderr=err,
        )
    process.logs = logs
    return process
