"""What profiling costs a PyTorch job. The workloads are served from a process of their own."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.harness import (
    Estimate,
    Remote,
    Settings,
    Timing,
    estimate,
    interleave,
    ratio,
    report,
    serve,
    timed,
)
from smdebug_lite.core import threads

HERE = "benchmarks.profiler"
STEP_S = 0.020
TURN_STEPS = 25  # As long as the writer's period, so that each turn holds one write.
# Otherwise glibc returns memory and faults it in again, by chance, for up to 10% of a turn.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

_attached = ExitStack()


@cache
def _job(workload: str) -> Any:
    """The job "small", of 40 tiny modules; or "20 ms", whose batch is sized for that step."""
    import torch

    from benchmarks.torch_workloads import Job

    torch.set_num_threads(1)
    job = Job("small")
    if workload == "20 ms":
        layers = [m for _ in range(6) for m in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
        job.model, job.batch = torch.nn.Sequential(*layers), torch.randn(512, 256)
        job.optimizer = torch.optim.SGD(job.model.parameters(), lr=1e-3)
        for _ in range(3):
            step_s = min(timed(lambda: job.run(1)).wall for _ in range(10))
            job.batch = torch.randn(round(len(job.batch) * STEP_S / step_s), 256)
    return job


@contextmanager
def _profiling(folder: str, job: Any, **parameters: Any) -> Iterator[Any]:
    """A hook on the job that saves no tensor, with the timeline and the sampler at 100 ms."""
    from smdebug_lite.pytorch import Hook

    shutil.rmtree(folder, ignore_errors=True)
    config = {"ProfilingIntervalInMilliseconds": 100, "ProfilingParameters": parameters}
    Path(f"{folder}.json").write_text(json.dumps(config))
    os.environ["SMPROFILER_CONFIG_PATH"] = f"{folder}.json"
    with Hook(folder) as hook:
        hook.register_module(job.model)
        yield hook


def batch_rows(rows: int | None = None) -> int:
    """The size of the 20 ms job's batch, after setting it if one is given."""
    job = _job("20 ms")
    if rows is not None:
        job.batch = job.batch.new_empty(rows, 256).normal_()
    return len(job.batch)


def attach(folder: str | None) -> None:
    """Profile the 20 ms job from now on; with None, no longer."""
    _attached.close()
    if folder is not None:
        _attached.enter_context(_profiling(folder, _job("20 ms")))
    _job("20 ms").run(2)


def steps(count: int) -> Timing:
    """Steps of that job."""
    return timed(lambda: _job("20 ms").run(count))


def start_and_close(folder: str) -> Timing:
    """Making the hook, and closing it after enough steps to fill the trace of the last ones."""
    job, began = _job("small"), time.perf_counter()
    with _profiling(folder, job):
        start_s = time.perf_counter() - began
        job.run(600)
        began = time.perf_counter()
    return Timing(start_s + time.perf_counter() - began)


def thread_shares(folder: str, seconds: float) -> list[float]:
    """The share of a core that the sampler's thread uses, and the writer's, while the job runs."""
    job = _job("20 ms")
    with _profiling(folder, job):
        job.run(10)
        idents = {thread.name: thread.ident for thread in threads.running()}
        names = "sampler", "profiler"
        clocks = [time.pthread_getcpuclockid(idents[name]) for name in names]
        before = np.array([time.clock_gettime(clock) for clock in clocks])
        wall_s = timed(lambda: job.run(round(seconds / STEP_S))).wall
        return list((np.array([time.clock_gettime(clock) for clock in clocks]) - before) / wall_s)


def spans(folder: str) -> list[float]:
    """Seconds for an empty span: on the calling thread, and on the writer's afterwards."""
    count = 4000
    with _profiling(folder, _job("small")) as hook:
        time.sleep(0.1)

        def work() -> None:
            for _ in range(count):
                with hook.span("augment"):
                    pass

        own_s = timed(work).wall
        return [own_s / count, timed(lambda: time.sleep(0.6)).background / count]


def window(folder: str, window_steps: int) -> list[float]:
    """Seconds for a step before a window, in it and after it; the closing pause; its events."""
    from smdebug_lite.profiler import LocalAlgorithmMetricsReader

    job, lead = _job("small"), 200
    config = {"StartStep": lead, "NumSteps": window_steps}
    with _profiling(folder, job, DetailedProfilingConfig=config):
        before = [timed(lambda: job.run(1)).wall for _ in range(lead)]
        during = [timed(lambda: job.run(1)).wall for _ in range(window_steps)]
        closing = timed(lambda: job.run(1)).wall
        after = [timed(lambda: job.run(1)).wall for _ in range(lead)]
    events = LocalAlgorithmMetricsReader(folder).get_events(0, 4e15, event_type="TFProfilerMetrics")
    step_s = [float(np.median(times)) for times in (before, during, after)]
    return [*step_s, closing - step_s[0], len(events)]


def endless_window(folder: str) -> list[float]:
    """A window with no end: the longest step in seconds, and the growth of RSS in bytes."""
    import torch

    job, process = _job("small"), psutil.Process()
    with _profiling(folder, job, DetailedProfilingConfig={"DurationInSeconds": 1e9}):
        rss, longest_s = process.memory_info().rss, timed(lambda: job.run(1)).wall
        while torch.autograd._profiler_enabled():
            longest_s = timed(lambda: job.run(1)).wall
        return [longest_s, process.memory_info().rss - rss]


def _report_cost(cost: Estimate, control: Estimate, step_s: float) -> None:
    figures = cost.show(), f"control {control.show()}", cost.at_most(1.01)
    report(f"{step_s * 1e3:.1f} ms a step", *figures)


def profiler_steps(settings: Settings) -> None:
    """Step time with the timeline and the sampler at 100 ms, against the bare loop."""
    with patch.dict(os.environ, STEADY_HEAP), Remote(HERE) as one, Remote(HERE) as other:
        other.call("batch_rows", one.call("batch_rows"))

        def duel(folder: str | None) -> np.ndarray:
            """A machine's speed drifts within a turn, so two processes alternate step by step."""
            seconds = np.zeros(2)
            for folders, roles in (((folder, None), [0, 1]), ((None, folder), [1, 0])):
                one.call("attach", folders[0])
                other.call("attach", folders[1])
                for _ in range(TURN_STEPS):
                    seconds[roles] += [side.call("steps", 1)[0] for side in (one, other)]
            return seconds

        turns = {"ours": partial(duel, settings.folder), "control": partial(duel, None)}
        rows = interleave(turns, settings.rounds(20))
    cost, control = (estimate(rows[name][:, 0] / rows[name][:, 1]) for name in turns)
    _report_cost(cost, control, float(np.median(rows["control"])) / TURN_STEPS / 2)


def profiler_one_core(settings: Settings) -> None:
    """The same, with the job and our threads pinned to one core."""
    with patch.dict(os.environ, STEADY_HEAP), Remote(HERE, one_core=True) as remote:

        def turn(folder: str | None) -> Any:
            remote.call("attach", folder)
            return remote.call("steps", TURN_STEPS)

        folders = {"bare": None, "control": None, "ours": settings.folder}
        turns = {name: partial(turn, folder) for name, folder in folders.items()}
        rows = interleave(turns, settings.rounds(55))
    cost, control = (ratio(rows[name], rows["bare"]) for name in ("ours", "control"))
    _report_cost(cost, control, float(np.median(rows["bare"][:, 0])) / TURN_STEPS)


def profiler_parts(settings: Settings) -> None:
    """The sampler at 100 ms, a user's span, and the profiler's start and close."""
    with Remote(HERE) as remote:

        def measure(function: str, rounds: int, *args: Any) -> np.ndarray:
            turn = remote.turn(function, settings.folder, *args)
            return interleave({"": turn}, settings.rounds(rounds))[""]

        if hasattr(time, "pthread_getcpuclockid"):
            sampler, writer = (estimate(100 * row) for row in measure("thread_shares", 7, 6).T)
            report("sampler, of one core", sampler.show("%", 2), sampler.at_most(1))
            report("writer, of one core", writer.show("%", 2))
        own, later = (estimate(1e6 * row) for row in measure("spans", 11).T)
        report("a span", own.show("us", 2), f"later {later.show('us', 2)}", own.at_most(3))
        fixed = estimate(measure("start_and_close", 7)[:, 0])
        report("making the hook and close(), once", fixed.show("ms", 0, 1e3))


def profiler_windows(settings: Settings) -> None:
    """Detailed profiling of a step of 1,000 tiny operators, which is its worst case."""
    with Remote(HERE) as remote:
        turns = {str(n): remote.turn("window", settings.folder, n) for n in (3, 30)}
        for count, rows in interleave(turns, settings.rounds(11)).items():
            before, during, after, pause, events = rows.T
            report(
                f"{count} steps, {events[0]:,.0f} events",
                f"pause {estimate(pause).show('ms', 0, 1e3)}",
                f"step inside {estimate(during / before).show(digits=2)}",
                f"after {estimate(after / before).show(digits=2)}",
            )
    with Remote(HERE) as remote:
        pause_s, growth = remote.call("endless_window", settings.folder)
    report("no end, cut (one run)", f"pause {pause_s:.1f} s", f"RSS grows by {growth / 1e6:.0f} MB")


BENCHMARKS = [profiler_steps, profiler_one_core, profiler_parts, profiler_windows]

if __name__ == "__main__":
    serve(
        [batch_rows, attach, steps, start_and_close, thread_shares, spans, window, endless_window]
    )
