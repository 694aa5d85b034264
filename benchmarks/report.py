"""The report of a long run of a deep model: its size, its memory, and its time against reading."""

from __future__ import annotations

import gc
import math
import os
import resource
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import (
    Remote,
    Settings,
    estimate,
    interleave,
    ratio,
    report,
    serve,
    timed,
)
from smdebug_lite import SaveConfig
from smdebug_lite.capture.flight.budget import THINNING_BYTES
from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.core import vitals
from smdebug_lite.report import Report, rendering
from smdebug_lite.report.rows import Chart, HeatMaps
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.vitals import VitalsWriter, row_type
from smdebug_lite.trials import create_trial

STEPS, LAYERS = 100_000, 500
_SPIKE_SIZE = 4096.0
_TABLES = (vitals.STEPS, vitals.EVALUATION, vitals.PARAMETERS, vitals.ACTIVATIONS)
_STEPS_A_BLOCK = 100
_SAVE_INTERVAL = 500


def spike_of(steps: int) -> int:
    """The one step at which the loss and one layer's gradient are far up. Both runs sample it."""
    return steps * 2 // 3 // 16000 * 16000 or steps // 2


def _losses(steps: int) -> np.ndarray:
    level = 0.5 + 2 * np.exp(-3 * np.arange(steps) / steps)
    losses = level * np.random.default_rng(0).lognormal(0, 0.1, steps)
    losses[spike_of(steps)] = _SPIKE_SIZE
    return losses.astype(np.float32)


def write_watched(folder: str, steps: int = STEPS, layers: int = LAYERS) -> None:
    """Noisy vitals, with the layers sampled as densely as the recorder ever does."""
    rng, losses = np.random.default_rng(0), _losses(steps)
    names = tuple(f"blocks.{number}.linear" for number in range(layers))
    kinds, sizes = ("Linear",) * layers, (1024,) * layers
    weights = tuple(f"{name}.weight" for name in names)
    layouts = (
        vitals.STEP_LAYOUT,
        vitals.Layout(vitals.PARAMETERS, vitals.ParameterVitals._fields, weights, kinds, sizes),
        vitals.Layout(vitals.ACTIVATIONS, vitals.ActivationVitals._fields, names, kinds),
    )
    usual = {"learning_rate": 1e-3, "update_ratio": 1e-3, "dead": 0.05, "saturated": 0.05}
    usual |= {"input_dead": 0.05, "input_saturated": 0.05, "memory_bytes": 1e9}
    fixed = {"has_loss": 1, "trainable": 1, "optimized": 1, "optimizer": 0, "skipped": 0}
    fixed |= {"stale_gradients": 0, "inference_seconds": 0}
    start_us = time.time_ns() // 1000 - 100_000 * steps
    BaseHook(folder).close()
    writer, written = VitalsWriter(LocalStore(folder), 0, "worker_0"), 0
    for start in range(0, steps, _STEPS_A_BLOCK):
        blocks, every = {}, np.arange(start, min(start + _STEPS_A_BLOCK, steps))
        sampled = every[every % (1 << written // THINNING_BYTES) == 0]
        for layout in layouts:
            at = sampled if layout.layers else every
            rows = np.zeros(len(at), row_type(layout))
            rows["global_step"] = rows["step"] = at
            rows["time_us"] = start_us + 100_000 * at
            values = rows["values"]
            values[:] = rng.lognormal(0, 0.1, values.shape)
            for number, column in enumerate(layout.columns):
                scale = 0.1 if column == "step_seconds" else 0.014 if "seconds" in column else 1
                values[..., number] *= usual.get(column, scale)
                if column in fixed or column == "loss":
                    values[..., number] = fixed.get(column, losses[at])
            if layout.table == vitals.PARAMETERS:
                values[at == spike_of(steps), layers // 3, 0] = _SPIKE_SIZE
            written += rows.nbytes * bool(layout.layers)
            blocks[layout] = rows
        writer.write({layout: rows for layout, rows in blocks.items() if len(rows)})


def write_saved(folder: str, steps: int = STEPS, layers: int = LAYERS) -> None:
    """A hook's run: the loss of every step, and weights and gradients at the default interval."""
    rng, losses = np.random.default_rng(0), _losses(steps)
    with BaseHook(
        folder, save_config=SaveConfig(save_interval=_SAVE_INTERVAL), strict=True
    ) as hook:
        for step in range(steps):
            hook._session.begin_step()
            hook.save_scalar("loss", losses[step])
            for number in range(layers) if step % _SAVE_INTERVAL == 0 else ():
                weight, gradient = rng.standard_normal((2, 16, 16), np.float32)
                if (step, number) == (spike_of(steps), layers // 3):
                    gradient[:] = _SPIKE_SIZE / 16
                hook.save_tensor(f"blocks.{number}.weight", weight, "weights")
                hook.save_tensor(f"gradient/blocks.{number}.weight", gradient, "gradients")


def read(folder: str) -> list[float]:
    """Every column of the vitals, and every saved value, through a trial."""

    def work() -> None:
        trial = create_trial(folder)
        for table in map(trial.vitals, _TABLES):
            for column in table.columns:
                table[column]
        for name in trial.tensor_names():
            trial.tensor(name).values()

    return list(timed(work))


def build(folder: str) -> list[float]:
    """The whole page, as in a new process: nothing of an earlier one is kept."""
    for cached in (rendering._plotly, rendering._template, rendering._template_file):
        cached.cache_clear()
    gc.collect()
    return list(timed(lambda: Report(folder).save(f"{folder}.html")))


def peak_bytes() -> int:
    """This process's largest resident memory so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def shows_the_spike(folder: str, steps: int = STEPS, layers: int = LAYERS) -> bool:
    """Whether the loss's curve and the gradients' heat map both hold it, in the right place."""
    blocks = [block for section in Report(folder)._page.sections for block in section.blocks]
    loss = next(block for block in blocks if isinstance(block, Chart)).curves[0]
    heat = next(block for block in blocks if isinstance(block, HeatMaps)).maps[0]
    column = np.searchsorted(heat.steps, spike_of(steps), "right") - 1
    in_curve = loss.values[loss.steps == spike_of(steps)].tolist() == [_SPIKE_SIZE]
    return in_curve and math.isclose(heat.cells[layers // 3, column], _SPIKE_SIZE)


def _measure(settings: Settings, write: Callable[[str], None], rounds: int) -> None:
    folder = os.path.join(settings.folder, "run")
    with Remote("benchmarks.report") as writer:
        writer.call(write.__name__, folder)
    with Remote("benchmarks.report") as reader, Remote("benchmarks.report") as builder:
        turns = {name: reader.turn("read", folder) for name in ("read", "control")}
        times = interleave(
            turns | {"report": builder.turn("build", folder)}, settings.rounds(rounds), warm_up=0
        )
        peak, spike = builder.call("peak_bytes"), builder.call("shows_the_spike", folder)
    slower, size = ratio(times["report"], times["read"]), os.path.getsize(f"{folder}.html")
    report("reading", estimate(times["read"][:, 0]).show("s"))
    report("reading against itself", ratio(times["control"], times["read"]).show(digits=2))
    report("the report against reading", slower.show(digits=2), slower.at_most(3))
    report("the page", f"{size / 1e6:.1f} MB", f"target < 10: {'met' if size < 1e7 else 'MISSED'}")
    report(
        "peak memory", f"{peak / 1e6:.0f} MB", f"target < 1000: {'met' if peak < 1e9 else 'MISSED'}"
    )
    report("a spike of one step", "visible" if spike else "LOST")


def report_watched(settings: Settings) -> None:
    """The report of a watched run of 100,000 steps and 500 layers."""
    _measure(settings, write_watched, rounds=9)


def report_saved(settings: Settings) -> None:
    """The report of a hook's run of 100,000 steps, which saves 500 layers on every 500th."""
    _measure(settings, write_saved, rounds=3)


BENCHMARKS = [report_watched, report_saved]

if __name__ == "__main__":
    serve([write_watched, write_saved, read, build, peak_bytes, shows_the_spike])
