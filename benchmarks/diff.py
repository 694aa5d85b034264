"""What `diff` costs against reading both runs, and how much stopping early saves."""

from __future__ import annotations

import os
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import Settings, estimate, interleave, ratio, report, timed
from benchmarks.rules import read_all
from smdebug_lite import modes
from smdebug_lite.core.collection import CollectionManager
from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import (
    ACTIVATIONS,
    PARAMETERS,
    STEP_LAYOUT,
    ActivationVitals,
    Layout,
    ParameterVitals,
)
from smdebug_lite.diff import diff as compare
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.layout import collections_file
from smdebug_lite.storage.run_folder import begin_attempt, end_attempt
from smdebug_lite.storage.step_file import StepFile
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.vitals import VitalsWriter, row_type
from smdebug_lite.trials import create_trial

_LAYERS = 8


def _finish(store: LocalStore, attempt: Attempt) -> None:
    store.put(collections_file("worker_0"), CollectionManager().to_json().encode())
    end_attempt(store, attempt, 1)


def _write_tensors(folder: str, steps: int, size: int, error: float = 0, start: int = 0) -> int:
    """Weights, outputs and gradients, off by `error` from step `start`. Returns their bytes."""
    store, noise = (
        LocalStore(folder),
        np.random.default_rng(0).standard_normal(2 * size, np.float32),
    )
    attempt = begin_attempt(store, "worker_0", alone=True, resume=False)
    forms = ("Net_fc{}.weight", "fc{}_output_0", "gradient/Net_fc{}.weight")
    names = [form.format(layer) for form in forms for layer in range(_LAYERS)]
    for step in range(steps):
        file = StepFile(store, "worker_0", StepId(step, modes.TRAIN, step), 0)
        for number, name in enumerate(names):
            value = noise[(7 * step + number) % size :][:size]
            file.add(name, value * np.float32(1 + error * (step >= start)))
        file.publish()
    _finish(store, attempt)
    return steps * len(names) * size * 4


def _write_vitals(folder: str, steps: int, layers: int, spacing: int) -> None:
    store = LocalStore(folder)
    attempt, writer = (
        begin_attempt(store, "worker_0", True, False),
        VitalsWriter(store, 0, "worker_0"),
    )
    names, kinds = tuple(f"fc{n}" for n in range(layers)), ("Linear",) * layers
    weights = tuple(f"{name}.weight" for name in names)
    for layout, every in (
        (STEP_LAYOUT, 1),
        (Layout(PARAMETERS, ParameterVitals._fields, weights, kinds, (1,) * layers), spacing),
        (Layout(ACTIVATIONS, ActivationVitals._fields, names, kinds), spacing),
    ):
        at = np.arange(0, steps, every)
        rows = np.zeros(len(at), row_type(layout))
        rows["global_step"] = rows["step"] = at
        rows["values"].T[...] = 1 + np.sin(at) / 2
        writer.write({layout: rows})
    _finish(store, attempt)


def _expect(alike: bool, a: str, b: str, everything: bool = False) -> None:
    if (found := compare(a, b, all=everything)).alike != alike:
        raise RuntimeError(str(found))


def _peak(work: Callable[[], object]) -> str:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def _against_reading(settings: Settings, steps: int, size: int) -> None:
    a, rounded, other = (os.path.join(settings.folder, name) for name in ("a", "rounded", "other"))
    total = _write_tensors(a, steps, size)
    _write_tensors(rounded, steps, size, error=1e-6)
    _write_tensors(other, steps, size, error=0.1, start=1)

    def read() -> None:
        read_all(a)
        read_all(rounded)

    work: dict[str, Callable[[], object]] = {
        "reading both": read,
        "reading again": read,
        "equal runs": partial(_expect, True, a, a),
        "runs that differ by rounding": partial(_expect, True, a, rounded),
        "runs that part at step 1": partial(_expect, False, a, other),
        "the same with --all": partial(_expect, False, a, other, True),
    }
    times = interleave({k: partial(timed, w) for k, w in work.items()}, settings.rounds(7))
    report(f"two runs of {total / 1e6:.0f} MB in {steps} steps")
    for label, rows in times.items():
        slower = ratio(rows, times["reading both"]).show(digits=2)
        report(f"  {label}", estimate(rows[:, 0]).show("s"), slower)
    report("  peak memory with --all", _peak(work["the same with --all"]))


def diff(settings: Settings) -> None:
    """`diff` on runs with tensors of 1 MB, against reading both."""
    _against_reading(settings, steps=20, size=250_000)


def diff_small(settings: Settings) -> None:
    """The same with tensors of 4 kB, where the work per tensor counts and not that per byte."""
    _against_reading(settings, steps=300, size=1000)


def diff_vitals(settings: Settings) -> None:
    """`diff` on the vitals of 100,000 steps and 500 layers, against reading them."""
    a, b = (os.path.join(settings.folder, name) for name in "ab")
    _write_vitals(a, 100_000, 500, spacing=64)
    _write_vitals(b, 100_000, 500, spacing=128)

    def read() -> None:
        for trial in map(create_trial, (a, b)):
            for table in map(trial.vitals, ("steps", PARAMETERS, ACTIVATIONS)):
                for column in table.columns:
                    table[column]

    work = partial(_expect, True, a, b)
    turns = {"read": partial(timed, read), "diff": partial(timed, work)}
    times = interleave(turns, settings.rounds(5))
    slower = ratio(times["diff"], times["read"]).show(digits=2)
    report("alike to the end", estimate(times["diff"][:, 0]).show("s"), slower)
    report("peak memory", _peak(work))


BENCHMARKS = [diff, diff_small, diff_vitals]
