"""The parts of AWS's profiler report, in its order."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from smdebug_lite.detectors.builtin.system import (
    CPU,
    GPU,
    GPU_MEMORY,
    IO_WAIT,
    CPUBottleneck,
    IOBottleneck,
)
from smdebug_lite.detectors.profiles import percentiles
from smdebug_lite.report.curves import MEMORY, TO_PROFILE
from smdebug_lite.report.gathering import Timeline
from smdebug_lite.report.reading import Reading
from smdebug_lite.report.rows import Block, Chart, Column, Curve, Measure, Missing, Section, Table
from smdebug_lite.report.verdict import rules_table

_METRICS = {
    CPU: ("CPU", "percent"),
    GPU: ("GPU", "percent"),
    MEMORY: ("CPU memory", "percent"),
    GPU_MEMORY: ("GPU memory", "percent"),
    IO_WAIT: ("I/O wait", "percent"),
    "ProcessCPUPercent": ("This job's CPU (100% is a core)", "percent"),
    "ProcessRSSBytes": ("This job's memory", "bytes"),
    "GPUMemoryUsedBytes": ("GPU memory in use", "bytes"),
    "GPUPowerWatts": ("GPU power, in watts", "number"),
    "GPUTemperatureCelsius": ("GPU temperature, in °C", "number"),
    "IOPS": ("Disk operations a second", "number"),
    "ReadThroughputInBytesPerSecond": ("Disk reads", "rate"),
    "WriteThroughputInBytesPerSecond": ("Disk writes", "rate"),
    "ReceiveBytesPerSecond": ("Network in", "rate"),
    "TransmitBytesPerSecond": ("Network out", "rate"),
}
_RANKS = {"Min": 0, "p50": 50, "p95": 95, "p99": 99, "Max": 100}
_BOX = (5, 25, 50, 75, 95)
_BINS, _MAX_NODES, _MAX_PHASES = 40, 64, 12


class Times(NamedTuple):
    """When the job and its training loop began and ended, in Unix seconds."""

    start: float
    first_step: float | None
    last_step: float | None
    end: float


def times(reading: Reading) -> Times | None:
    """As far as the run tells."""
    loop = [
        rows[[0, -1], [0, 1]]
        for p in reading.timeline.stepping().values()
        if len(rows := p.steps())
    ]
    if not loop:
        loop = [
            np.array([own.times[0], own.times[-1] + np.nan_to_num(own["step_seconds"][-1])])
            for own in reading.workers.values()
        ]
    known = [float(time) for ends in loop for time in ends]
    first, last = min(known, default=None), max(known, default=None)
    noted = [reading.source.started_us(), *(a.end_us for a in reading.source.attempts())]
    known += [time_us / 1e6 for time_us in noted if time_us is not None]
    known += reading.sampled_s or ()
    return Times(min(known), first, last, max(known)) if known else None


def section(reading: Reading, when: Times | None) -> Section:
    """All of them."""
    timeline = reading.timeline
    about = "Everything in SageMaker Debugger's profiler report."
    job = _job(when) if when and when.end > when.start else Missing("The job", TO_PROFILE)
    if not timeline.nodes() and not reading.workers:
        rest = Missing("System usage, step durations and the profiler's rules", TO_PROFILE)
        return Section("system", "System", about, [job, rest] if isinstance(job, Table) else [rest])
    no_gpu = "The job saw no NVIDIA GPU. Check `CUDA_VISIBLE_DEVICES` if it should have."
    blocks = [
        job,
        _usage(timeline) or Missing("System usage", TO_PROFILE),
        _framework(reading, when) or Missing("Framework metrics", TO_PROFILE),
        rules_table("The profiler's rules", reading.profiler_findings),
        *(_durations(reading) or [Missing("Step durations", TO_PROFILE)]),
        _boxes(timeline),
        bottlenecks(timeline)
        or Missing(
            "GPU use, bottlenecks and load balancing", no_gpu if timeline.nodes() else TO_PROFILE
        ),
    ]
    if len(timeline.nodes()) == 1:
        blocks = [_without_nodes(block) if isinstance(block, Table) else block for block in blocks]
    return Section("system", "System", about, [block for block in blocks if block])


def _without_nodes(table: Table) -> Table:
    kept = [number for number, column in enumerate(table.columns) if column.title != "Node"]
    return table.only(kept)


def _job(when: Times) -> Table:
    stages = [("The whole job", when.start, when.end)]
    if when.first_step is not None and when.last_step is not None:
        stages += [
            ("Initialisation", when.start, when.first_step),
            ("Training loop", when.first_step, when.last_step),
            ("Finalisation", when.last_step, when.end),
        ]
    rows = [(name, (b - a) / (when.end - when.start), b - a, a, b) for name, a, b in stages]
    columns = [Column("Stage"), Column("Share", "bar"), Column("Took", "seconds")]
    return Table("The job", [*columns, Column("From", "moment"), Column("To", "moment")], rows)


def _usage(timeline: Timeline) -> Table | None:
    rows = []
    for node in timeline.nodes()[:_MAX_NODES]:
        own = timeline.metrics(node)
        for metric, (name, unit) in _METRICS.items():
            if metric in own:
                times, values = timeline.readings(node, metric)
                ranked = percentiles(times, values, _RANKS.values())
                rows.append((name, node, *(Measure(value, unit) for value in ranked)))
    columns = [Column("Metric"), Column("Node", "name"), *(Column(r, "measure") for r in _RANKS)]
    return Table("System usage", columns, rows, folded=len(rows) > 30) if rows else None


def _framework(reading: Reading, when: Times | None) -> Table | None:
    timeline = reading.timeline
    processes = timeline.stepping().values()
    if not processes or when is None or when.first_step is None or when.last_step is None:
        return None
    if not (loop := (when.last_step - when.first_step) * len(processes)) > 0:
        return None
    steps: dict[str, float] = {}
    for process in processes:
        for mode in process.step_rows:
            starts, ends, _, weights = process.steps(mode).T
            took = float((ends - starts) @ weights)
            steps[f"{mode} steps"] = steps.get(f"{mode} steps", 0) + took
    steps["Between steps"] = max(loop - sum(steps.values()), 0)
    phases: Counter[str] = Counter()
    for (phase, _), (_, total, _) in timeline.totals.items():
        phases[phase] += round(total)
    parts = {phase: total / 1e6 for phase, total in phases.most_common(_MAX_PHASES)}
    for phase in ("Forward", "Backward", "Optimizer") if reading.watched else ():
        # The timeline of a watched run is thinned, and its vitals are whole.
        own = (steps.phase_seconds()[phase.lower()] for steps in reading.workers.values())
        parts[phase] = sum(own)
    parts |= {
        f"{device} operators": timeline.operators.seconds(device) for device in ("CPU", "GPU")
    }
    rows = [(name, took / loop, took) for name, took in (steps | parts).items() if took > 0]
    columns = [
        Column("In the timeline"),
        Column("Share of the loop", "bar"),
        Column("Time", "seconds"),
    ]
    note = "Phases overlap the steps. The loader and operators count only while they are profiled."
    return Table("Framework metrics", columns, rows, note)


def _durations(reading: Reading) -> list[Block]:
    found = []
    for node, process in list(reading.timeline.stepping().items())[:_MAX_NODES]:
        for mode in process.step_rows:
            if not (reading.watched and mode == "TRAIN"):
                took = np.diff(process.steps(mode)[:, :2])[:, 0]
                found.append((node, mode, took, mode == process.training_mode))
    for worker, own in list(reading.workers.items())[: _MAX_NODES * reading.watched]:
        took = own["step_seconds"].astype(float)
        found.append((worker, "TRAIN", took[np.isfinite(took)], True))
    rows, training = [], []
    for name, mode, took, trains in sorted(found, key=lambda row: not row[3]):
        if len(took):
            outliers = int((took > took.mean() + 3 * took.std()).sum())
            ranked = np.percentile(took, list(_RANKS.values()))
            rows.append((name, mode, len(took), took.mean(), *ranked, outliers))
            training += [took] * trains
    if not training:
        return []
    columns = [Column("Process", "name"), Column("Mode"), Column("Steps", "count")]
    columns += [
        *(Column(name, "seconds") for name in ("Mean", *_RANKS)),
        Column("Outliers", "count"),
    ]
    note = "" if reading.watched else "Without the time between steps. "
    note += "An outlier is 3 standard deviations above the mean."
    # Bins of equal ratios, since the first step can take a thousand times the usual.
    counts, edges = np.histogram(np.log(np.maximum(np.concatenate(training), 1e-6)), _BINS)
    bins = Curve("steps", np.exp((edges[1:] + edges[:-1]) / 2), counts.astype(float))
    histogram = Chart("Training steps by duration", [bins], "seconds", "histogram")
    return [Table("Step durations", columns, rows, note), histogram]


def _boxes(timeline: Timeline) -> Table | None:
    rows = []
    for node in timeline.nodes()[:_MAX_NODES]:
        parts = [("CPU", CPU, "")] * (CPU in timeline.metrics(node))
        parts += [(gpu, GPU, gpu) for gpu in timeline.devices(node, GPU)]
        parts += [(f"{gpu} memory", GPU_MEMORY, gpu) for gpu in timeline.devices(node, GPU_MEMORY)]
        for name, metric, device in parts:
            times, values = timeline.readings(node, metric, device)
            mean = np.mean(percentiles(times, values, np.arange(0.05, 100, 0.1)))
            box = percentiles(times, values, _BOX)
            rows.append((name, node, box, mean, box[0], box[-1]))
    columns = [Column("Device"), Column("Node", "name"), Column("Use, from 0 to 100%", "box")]
    columns += [Column(name, "percent") for name in ("Mean", "p5", "p95")]
    note = (
        "A line runs from p5 to p95, and its box from p25 to p75. If all are low, the batch can "
        "grow. If GPUs differ, their load is out of balance."
    )
    return Table("How busy each device is", columns, rows, note) if rows else None


def bottlenecks(timeline: Timeline) -> Table | None:
    """How often each GPU is idle, and what is strained meanwhile."""
    cpu, io, rows = CPUBottleneck(), IOBottleneck(), []
    for node in timeline.nodes()[:_MAX_NODES]:
        for gpu in timeline.devices(node, GPU):
            at, use = timeline.readings(node, GPU, gpu)
            idle, shares = use < cpu.gpu_threshold, []
            for metric, limit in ((CPU, cpu.limit()), (IO_WAIT, io.limit())):
                other = timeline.readings(node, metric)
                shares.append(
                    (idle & (np.interp(at, *other) > limit)).mean() if other.size else None
                )
            rows.append((gpu, node, idle.mean(), *shares))
    columns = [Column("GPU"), Column("Node", "name"), Column("Idle", "bar")]
    columns += [Column("Idle, with the CPU busy", "bar"), Column("Idle, waiting for I/O", "bar")]
    note = (
        f"Shares of the samples. Idle is under {cpu.gpu_threshold:g}%, a busy CPU over "
        f"{cpu.limit():g}%, and I/O wait counts over {io.limit():g}%."
    )
    return Table("CPU and I/O bottlenecks", columns, rows, note) if rows else None
