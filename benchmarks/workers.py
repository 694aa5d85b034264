"""Jobs of many workers: how reading grows with their number, and what each one writes."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import ROOT, Settings, estimate, interleave, ratio, report, timed
from smdebug_lite import modes
from smdebug_lite.core.collection import CollectionManager
from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import (
    ACTIVATIONS,
    FINGERPRINT,
    PARAMETERS,
    STEP_LAYOUT,
    ActivationVitals,
    Incident,
    Layout,
    ParameterVitals,
    StepVitals,
)
from smdebug_lite.rules import check
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.step_file import StepFile
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.vitals import VitalsWriter, row_type, write_incident
from smdebug_lite.trials import create_trial

_STEPS, _EVERY, _LAYERS, _SAVED_STEPS = 1000, 32, 24, 4
_START_US = 1_700_000_000_000_000
_SLOW_RANK = 5
_RANKS, _RANKS_PER_HOST = 1024, 8
_OF_EACH_RANK = (layout.ATTEMPTS, layout.SUMMARY, "framework", "vitals")


def write_job(folder: str, workers: int) -> None:
    """A watched job that also saves a few tensors on every rank. One rank's loader is slow."""
    store, rng, steps = LocalStore(folder), np.random.default_rng(0), np.arange(_STEPS)
    layers = tuple(f"fc{number}" for number in range(_LAYERS))
    weights = tuple(f"{layer}.weight" for layer in layers)
    columns = (*ParameterVitals._fields, FINGERPRINT)
    parameters = Layout(PARAMETERS, columns, weights, ("Linear",) * _LAYERS, (64,) * _LAYERS)
    activations = Layout(ACTIVATIONS, ActivationVitals._fields, layers, ("Linear",) * _LAYERS)
    collections = CollectionManager()
    collections.set_num_workers(workers)
    collections.get("weights").include("weight")
    for rank in range(workers):
        worker, wait = f"worker_{rank}", 0.05 * (rank == _SLOW_RANK)
        attempt = Attempt(0, worker, "far", 1, None, _START_US, rank=rank, world_size=workers)
        attempt.end_us = _START_US + _STEPS * 10**6
        store.put(layout.attempt_file(0, worker), attempt.encode())
        store.put(layout.collections_file(worker), collections.to_json().encode())
        loss = (0.2 + 2 * np.exp(-steps / 200)) * rng.lognormal(0, 0.1, _STEPS)
        row = StepVitals(loss, 1, 0.01, 1, 0.07, wait, 0.01, 0.01, 0, 0, 0, 0, 1 << 30)
        row = row._replace(communication_seconds=0.05 - wait)
        sampled = steps[::_EVERY, None]
        tables = {
            STEP_LAYOUT: row,
            parameters: (1, 1 + sampled / _STEPS, 1e-3, 1, 1, sampled),
            activations: (0 * sampled, 1, 3, 0, 0, 0, 0),
        }
        blocks = {table: _rows(table, values) for table, values in tables.items()}
        VitalsWriter(store, 0, worker).write(blocks)
        write_incident(store, 0, 0, Incident("slowdown", 500, "Steps slowed.", worker=worker))
        for step in range(_SAVED_STEPS):
            file = StepFile(store, worker, StepId(step, modes.TRAIN, step), _START_US)
            for name in weights[:4]:
                file.add(name, rng.standard_normal(64, np.float32))
            file.publish()
    store.put(layout.END_MARKER, b"")


def _rows(table: Layout, columns: tuple[Any, ...]) -> np.ndarray:
    steps = np.arange(0, _STEPS, _EVERY if table.layers else 1)
    rows = np.zeros(len(steps), row_type(table))
    rows["global_step"] = rows["step"] = steps
    rows["values"] = np.stack(np.broadcast_arrays(*columns), -1)
    return rows


def _open(folder: str) -> None:
    assert len(create_trial(folder).steps()) == _SAVED_STEPS


def _diagnose(folder: str) -> None:
    [finding] = check(folder)
    assert (finding.rule, finding.worker) == ("Straggler", f"worker_{_SLOW_RANK}")


def many_workers(settings: Settings) -> None:
    """Opening and checking generated runs. Linear growth makes 512 workers 8 times 64."""
    sizes = (64, 128, 256, 512)
    for workers in sizes:
        write_job(f"{settings.folder}/{workers}", workers)
    tasks: dict[str, Callable[[str], object]] = {
        "open": _open,
        "check": _diagnose,
        "check --rule AllZero": partial(check, rules="AllZero:collection_names=weights"),
    }
    for name, task in tasks.items():
        work = {str(n): partial(timed, partial(task, f"{settings.folder}/{n}")) for n in sizes}
        times = interleave(work, settings.rounds(5))
        for count, rows in times.items():
            report(f"{name}, {count} workers", estimate(rows[:, 0]).show("ms", 0, 1e3))
        report(f"{name}, 512 against 64", ratio(times["512"], times["64"]).show(digits=1))


def files_per_rank(settings: Settings) -> None:
    """What two watched ranks write at a step a second. With --effort 60, they run for an hour."""
    steps = settings.rounds(60)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    command += ["-m", "benchmarks.workers_workloads", settings.folder, str(steps)]
    quiet = {"SMDEBUG_LOG_LEVEL": "error", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT, env={**os.environ, **quiet}, check=True)
    files: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for path in filter(Path.is_file, Path(settings.folder).rglob("*")):
        part = path.relative_to(settings.folder).parts[0]
        if path.name == layout.END_MARKER:
            part = "end markers"
        per = "host" if part == "system" else "rank" if part in _OF_EACH_RANK else "job"
        files[per, part] += 1
        sizes[per, part] += path.stat().st_size
    times = {"rank": _RANKS / 2, "host": _RANKS / _RANKS_PER_HOST, "job": 1}
    for per, part in sorted(files):
        share = 2 if per == "rank" else 1
        count, size = files[per, part] / share, sizes[per, part] / share
        report(f"{part}, a {per}, in {steps} s", f"{count:g} files", f"{size / 1e3:,.1f} kB")
    count, size = (sum(n * times[per] for (per, _), n in of.items()) for of in (files, sizes))
    label = f"{_RANKS:,} ranks, {_RANKS_PER_HOST} a host, in {steps} s"
    report(label, f"{count:,.0f} files", f"{size / 1e6:,.0f} MB")


BENCHMARKS = [many_workers, files_per_rank]
