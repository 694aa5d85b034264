"""Running a script bare and under the recorder, and holding the two against the contract."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "harm" / "jobs"
BARE, RUN, WATCH = "bare", "run", "watch"

MEMORY_SHARE, MEMORY_BYTES = 0.05, 64 << 20
TIME_SHARE, ALLOWANCE_SECONDS, ALLOWANCE_STEPS = 0.01, 2.0, 3
STEP_SECONDS = 0.0005  # The fixed cost of following a step.
EXIT_SECONDS = 3.0

_OUR_MESSAGE = re.compile(r"^\[smdebug_lite\] .*\n(?:    .*\n)*", re.MULTILINE)
# The time, the process and the thread, with which frameworks' own log lines begin.
_STAMP = re.compile(r"^[\[IWE\d][\d :.\-]{15,}", re.MULTILINE)
_POLL_SECONDS, _POLLS_PER_CENSUS = 0.02, 10


@dataclass
class Outcome:
    """One run of a script. Times and peaks are the training process's; NaN if it was killed."""

    status: int
    stdout: str
    stderr: str  # Without our lines.
    our_lines: str
    seconds: float  # From its start to the script's last line.
    exit_seconds: float  # From there to its end.
    training_seconds: float  # Without the imports, where the job tells it.
    peak_bytes: float
    device_peak_bytes: float
    helpers_peak_bytes: float  # Our background processes together.
    helpers_cpu_seconds: float


def run(
    script: str | Path,
    *args: object,
    how: str,
    folder: Path,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
    python: str = sys.executable,
) -> Outcome:
    """Run a script in `folder`. With `WATCH`, it is `harm.jobs.watched` that calls `watch`."""
    path = str(JOBS / script)  # An absolute path stays as it is.
    lead = ["-m", "smdebug_lite", "run"] if how == RUN else []
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        notes = Path(scratch)
        variables = {**os.environ, **(env or {}), "HARM_NOTES": scratch, "HARM_HOW": how}
        variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "harm" / "probe"), str(ROOT)])
        with open(notes / "out", "w") as out, open(notes / "err", "w") as err:
            process = psutil.Popen(
                [python, *lead, path, *map(str, args)],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            ended, helpers = _follow(process, notes, path, time.monotonic() + timeout)
        facts, errors = _facts_of(notes, path), (notes / "err").read_text()
        nan = float("nan")
        return Outcome(
            process.returncode,
            (notes / "out").read_text(),
            _OUR_MESSAGE.sub("", errors),
            "".join(_OUR_MESSAGE.findall(errors)),
            facts.get("last_line", nan) - facts.get("began", nan),
            ended - facts.get("last_line", nan),
            facts.get("training_seconds", nan),
            facts.get("peak_bytes", nan),
            facts.get("device_peak_bytes", nan),
            sum(peak for peak, _ in helpers.values()),
            sum(cpu for _, cpu in helpers.values()),
        )


def differences(bare: Outcome, ours: Outcome) -> list[str]:
    """Where the results, the output or the exit status differ. Jobs print their results."""
    pairs = {
        "status": (bare.status, ours.status),
        "stdout": (bare.stdout, ours.stdout),
        "stderr": (_STAMP.sub("", bare.stderr), _STAMP.sub("", ours.stderr)),
    }
    return [f"{name}: {a!r} became {b!r}" for name, (a, b) in pairs.items() if a != b]


def own_failures(ours: Outcome) -> list[str]:
    """A recorder that has failed, or has seen nothing, does no harm either. That must not pass."""
    failed = re.findall(r".*(?:failed \(|Problems:|model unwatched).*", ours.our_lines)
    unseen = ["nothing was recorded"] * ("Recording to" not in ours.our_lines)
    return [*(f"our own failure: {line}" for line in failed), *unseen]


def allowed_seconds(bare: Outcome, steps: int) -> float:
    """The budget, the allowance and the steps' fixed cost, for a job of so many steps."""
    seconds = 0 if math.isnan(bare.training_seconds) else bare.training_seconds
    allowance = max(ALLOWANCE_SECONDS, ALLOWANCE_STEPS * seconds / steps)
    return TIME_SHARE * seconds + allowance + STEP_SECONDS * steps


def excesses(bare: Outcome, ours: Outcome, steps: int) -> list[str]:
    """Which of the contract's limits on memory and time are passed."""
    limits = {
        "memory": (ours.peak_bytes, bare.peak_bytes * (1 + MEMORY_SHARE) + MEMORY_BYTES),
        "device memory": (
            ours.device_peak_bytes,
            bare.device_peak_bytes * (1 + MEMORY_SHARE) + MEMORY_BYTES,
        ),
        "time": (ours.seconds, bare.seconds + allowed_seconds(bare, steps)),
        "exit": (ours.exit_seconds, bare.exit_seconds + EXIT_SECONDS),
    }
    return [name for name, (value, limit) in limits.items() if not value <= limit]


def _facts_of(notes: Path, script: str) -> dict[str, Any]:
    """What the probe has noted of the process that runs the script."""
    for file in notes.glob("*.jsonl"):
        lines = file.read_text().split("\n")[:-1]
        facts = {key: value for line in lines for key, value in json.loads(line).items()}
        if facts.get("command", [])[:1] == [script]:
            return {**facts, "pid": int(file.stem)}
    return {}


def _follow(
    process: psutil.Popen, notes: Path, script: str, deadline: float
) -> tuple[float, dict[int, tuple[int, float]]]:
    """Wait for the end. Gives when the training process ended, and each helper's peak and CPU."""
    helpers: dict[int, tuple[int, float]] = {}
    job, ended, polls = None, None, 0
    while process.poll() is None:
        if time.monotonic() > deadline:
            os.killpg(process.pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
        job, polls = job or _facts_of(notes, script).get("pid"), polls + 1
        if job and not (ended or _is_running(job)):
            ended = time.time()
        if not polls % _POLLS_PER_CENSUS:
            _count_helpers(process, helpers)
    return ended or time.time(), helpers


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _count_helpers(root: psutil.Process, helpers: dict[int, tuple[int, float]]) -> None:
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            option, what, *_ = [*process.cmdline()[1:], "", ""]
            if option in ("-m", "-c") and "smdebug_lite" in what:
                peak = max(process.memory_info().rss, helpers.get(process.pid, (0, 0))[0])
                helpers[process.pid] = peak, sum(process.cpu_times()[:2])
