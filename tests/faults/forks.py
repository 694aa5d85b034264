"""Real processes without the wait for a framework: one parent imports it, and forks each job.

As a script, this is that parent. A job is a function in `jobs.py` or `keras_jobs.py`, which runs in
its folder and ends as any script does.
"""

import contextlib
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

PATIENCE_SECONDS = 180
# Mounts made under this are seen by no other process, and go with it.
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
ROOT = Path(__file__).parents[2]


@cache
def can_mount():
    if not shutil.which("unshare"):
        return False
    command = [*PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", Path(__file__).parent]
    return not subprocess.run(command, capture_output=True).returncode


def build_shim(folder):
    """shim.c as a library; None without a compiler."""
    if not shutil.which("cc"):
        return None
    library = folder / "shim.so"
    source = Path(__file__).with_name("shim.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


class Parent:
    def __init__(self, module, shim=None):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("SMDEBUG", "SMPROF"))}
        variables |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        variables |= {"LD_PRELOAD": str(shim)} if shim else {}
        command = [*PRIVATE_MOUNTS * can_mount(), sys.executable, "-m", __name__, module]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=variables, text=True, cwd=ROOT, **pipes)
        self._jobs = []

    def start(self, folder, function, env=None, **arguments):
        folder.mkdir(parents=True, exist_ok=True)
        stem = folder / f"job{len(self._jobs)}"
        pid = self.ask("start", str(stem), function, env or {}, arguments)
        self._jobs.append(Job(self, pid, stem))
        return self._jobs[-1]

    def run(self, folder, function, **arguments):
        job = self.start(folder, function, **arguments)
        assert job.wait() == 0, job.errors()
        return job

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        for job in self._jobs:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
        self._process.communicate()


class Job:
    """It leads a process group of its own. Each line that it prints is a JSON object."""

    def __init__(self, parent, pid, stem):
        self.pid, self._parent, self._stem, self._status = pid, parent, stem, None

    def poll(self):
        if self._status is None:
            self._status = self._parent.ask("poll", self.pid)
        return self._status

    def wait(self):
        self._until(lambda: self.poll() is not None)
        return self._status

    def send(self, number):
        os.kill(self.pid, number)

    def said(self, key):
        """Every value that it has printed under this key."""
        lines = self._stem.with_suffix(".out").read_text().split("\n")[:-1]
        lines = [line for line in lines if line.startswith("{")]  # Some releases of gloo print too.
        return [line[key] for line in map(json.loads, lines) if key in line]

    def until_said(self, key, times=1):
        self._until(lambda: len(self.said(key)) >= times or self.poll() is not None)
        assert len(self.said(key)) >= times, self.errors()

    def errors(self):
        return self._stem.with_suffix(".err").read_text()

    def _until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"The job hangs.\n{self.errors()}"
            time.sleep(0.003)


def serve(module):
    """Returns in each child, with its job; and in the parent, with None, once nobody asks."""
    jobs = importlib.import_module(f"tests.faults.{module}")
    gc.freeze()  # Spares each child the collection of the framework at its exit.
    for line in sys.stdin:
        verb, *request = json.loads(line)
        if verb == "poll":
            pid, status = os.waitpid(request[0], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), flush=True)
            continue
        stem, function, variables, arguments = request
        streams = [os.open(stem + end, os.O_WRONLY | os.O_CREAT) for end in (".out", ".err")]
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
                os.dup2(stream, number)
            os.chdir(os.path.dirname(stem))
            os.environ.update(variables)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it.
            return lambda: getattr(jobs, function)(**arguments)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        for stream in streams:
            os.close(stream)
        print(pid, flush=True)


if __name__ == "__main__" and (job := serve(sys.argv[1])):
    job()
