"""Runs whose every value is given, written by the real storage layer."""

import numpy as np

from smdebug_lite import modes
from smdebug_lite.cli import main
from tests.trials.runs import Worker


def write(folder, steps, mode=modes.GLOBAL):
    """`steps` has each step's tensors: in a list, or by step."""
    worker = Worker(folder)
    for step, tensors in steps.items() if isinstance(steps, dict) else enumerate(steps):
        worker.step(step, tensors, mode)
    worker.close()
    return folder


def f32(*values):
    return np.array(values, np.float32)


def where(found):
    return found.first.place.step, found.first.place.name


def run_command(capsys, *arguments):
    """The exit status, and what was printed."""
    capsys.readouterr()
    status = main(["diff", *map(str, arguments)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err
