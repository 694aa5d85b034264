"""The core on a system that is not Linux, as far as Linux can play one.

The script loses what Windows lacks before it imports the package. The libraries that have their own
code for each system are imported first. psutil alone may still read /proc; except in the
sandbox, which has no /proc for anyone.
"""

import json

import pytest

from tests.scripts import run_script

WITHOUT_POSIX = """
import mmap, os, select, shutil, signal, subprocess, sys
import filelock, numpy, platformdirs, psutil

SANDBOX = sys.argv[1] == "sandbox"
LACKING = {
    os: "fork forkpty register_at_fork pread pwrite preadv writev nice killpg setsid getpgid "
    "getpgrp getuid geteuid uname sysconf sched_getaffinity fdatasync posix_fadvise "
    "posix_fallocate getloadavg mkfifo statvfs O_NOFOLLOW O_NONBLOCK O_CLOEXEC O_DIRECTORY",
    signal: "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGCHLD SIGPIPE SIGXCPU "
    "pthread_sigmask pthread_kill sigpending sigwait alarm setitimer",
    mmap: "MAP_PRIVATE MAP_ANONYMOUS MAP_SHARED PROT_READ",
    select: "poll epoll",
}
shutil.disk_usage = lambda path, sizes=shutil.disk_usage('.'): sizes  # Windows has its own.
for module, names in LACKING.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp", "pty"]))
subprocess.Popen.kill = subprocess.Popen.terminate  # As on Windows.
sys.platform, psutil.LINUX = "another", SANDBOX
psutil.PROCFS_PATH = "no_proc" if SANDBOX else "/proc"

def hide(path):
    frame, by_psutil = sys._getframe(), False
    while frame and not by_psutil:
        frame, by_psutil = frame.f_back, "psutil" in frame.f_code.co_filename
    if str(path).startswith(("/proc", "/sys")) and not by_psutil:
        raise FileNotFoundError(2, "No such file or directory", str(path))

OPENING = ("open", "os.listdir", "os.scandir")
sys.addaudithook(lambda event, args: event in OPENING and hide(args[0]))
readlink = os.readlink
os.readlink = lambda path, **options: hide(path) or readlink(path, **options)
"""

JOB = """
import contextlib, importlib, io, json, pkgutil, time
import smdebug_lite

for part in "core storage capture profiler trials detectors rules debugger cli auto".split():
    package = importlib.import_module(f"smdebug_lite.{part}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if ".boot" not in module.name:  # That one acts when it is imported.
            importlib.import_module(module.name)

from smdebug_lite.cli import main
from smdebug_lite.profiler import LocalSystemMetricsReader
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import ToyHook

options = {"save_all": True, "save_config": smdebug_lite.SaveConfig(save_interval=1)}
for resume in (False, True):
    with ToyHook("run", export_tensorboard=True, strict=True, resume=resume, **options) as hook:
        hook.run(1, w=numpy.arange(1e5), g=[numpy.nan] if resume else [1.0])
        hook.flush()
        live_steps = create_trial("run").steps()
        while not (resume or SANDBOX or os.path.exists("run/system/incremental")):
            time.sleep(0.05)

trial, statuses = create_trial("run"), []
for command in (["ls", "run"], ["show", "run", "w"], ["check", "run"]):
    with contextlib.redirect_stdout(io.StringIO()):
        statuses.append(main(command))
samples = [] if SANDBOX else LocalSystemMetricsReader("run").get_events(0, 2**62)
print(json.dumps({
    "steps": [live_steps, trial.steps()],
    "sum": trial.tensor("w").value(1).sum(),
    "statuses": statuses,
    "sampled": sorted({sample.type for sample in samples}),
}))
"""


@pytest.mark.parametrize("system", ["windows", "sandbox"])
def test_the_core_imports_records_resumes_and_checks(tmp_path, system):
    (tmp_path / "profiler.json").write_text('{"ProfilingIntervalInMilliseconds": 100}')
    env = {"SMPROFILER_CONFIG_PATH": "profiler.json"}
    out, err = run_script(tmp_path, WITHOUT_POSIX + JOB, system, env=env)
    result = json.loads(out)
    assert (result["steps"], result["sum"]) == ([[0], [0, 1]], sum(range(10**5)))
    assert result["statuses"] == [0, 0, 1] and "warning" not in err
    assert system == "sandbox" or {"memory", "network", "process"} <= {*result["sampled"]}


@pytest.mark.long
def test_watch_and_run_need_neither_proc_nor_posix_signals(tmp_path):
    job = """
import smdebug_lite
from smdebug_lite.cli import main
from smdebug_lite.trials import create_trial

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with smdebug_lite.watch(model, "run", strict=True):
    for _ in range(5):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
print(len(create_trial("run").vitals().steps), main(["run", "other.py"]))
"""
    (tmp_path / "other.py").write_text("raise SystemExit(7)")
    out, _ = run_script(tmp_path, f"import torch._dynamo{WITHOUT_POSIX}{job}", "sandbox")
    assert out.split() == ["5", "7"]
