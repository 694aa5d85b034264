"""All that needs a real GPU, in one table. Without one, a rehearsal on the stand-in."""

from __future__ import annotations

import os
import subprocess
import sys

import torch

from harm import harness, table

_JOBS = "on_device.py"
_TESTS = ("tests/pytorch/test_gpu.py", "tests/pytorch/test_gpu_watch.py")


def main() -> int:
    """Returns the exit status."""
    # In another process: a context here would take memory from the job that fills the card.
    ask = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    card = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    where = f"On {card}" if card else "No GPU: this is a rehearsal on the stand-in, and proves none"
    print(f"{where}. torch {torch.__version__}.\n", flush=True)
    # The tests' outer conftest.py needs the whole test environment.
    pytest = [sys.executable, "-m", "pytest", "-q", "--confcutdir=tests/pytorch", *_TESTS]
    tests = subprocess.run(pytest, cwd=harness.ROOT, capture_output=True, text=True)
    problems = [tests.stdout[-6000:] + tests.stderr[-2000:]] * bool(tests.returncode)
    print(table.HEADER)
    print(f"| the GPU tests {'| ' * 7}{tests.stdout.strip().rpartition(os.linesep)[2]} |")
    for row in table.measure(_JOBS, table.kinds_in(_JOBS), 1, harness.RUN):
        if len(row.step_seconds) == 2:
            bare, ours = row.step_seconds
            row.kind += f", {bare * 1e3:.3g} ms a step, {ours / bare:.2f} times that"
        print(row, flush=True)
        problems += [f"{row.kind}: {breach}" for breach in row.breaches()]
    print("", *problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
