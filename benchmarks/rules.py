"""What the tensor rules cost on top of reading a run, and how that grows with its length."""

from __future__ import annotations

import os
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from benchmarks.harness import Settings, estimate, interleave, ratio, report, timed
from smdebug_lite import SaveConfig, modes
from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.detectors.builtin import TENSOR_RULES
from smdebug_lite.rules import Status, check
from smdebug_lite.trials import create_trial

_LAYERS = 8


class _Hook(BaseHook):
    def begin_step(self, mode: modes) -> None:
        self.set_mode(mode)
        self._session.begin_step()


def write_run(folder: str, steps: int, width: int, seed: int = 0) -> int:
    """A healthy run with data for every tensor rule. Returns the bytes of its tensors.

    Each layer has a weight and a gradient of width x width, and three activations of a batch of
    width / 4. Every fourth step is followed by an evaluation, which saves only its loss.
    """
    rng, batch, total = np.random.default_rng(seed), width // 4, 0
    noise = rng.standard_normal(2 * width * width, np.float32)
    starts = count(0, 7)

    def draw(*shape: int) -> np.ndarray:
        start = next(starts) % (width * width)
        return noise[start : start + np.prod(shape)].reshape(shape)

    with _Hook(folder, save_config=SaveConfig(save_interval=1), strict=True) as hook:
        for step in range(steps):
            labels, loss = np.arange(4 * batch) % 2, np.float32(steps + 20 + seed - step)
            saved: list[tuple[str, str, Any]] = [
                ("default", "hybridsequential0_input_0", draw(batch, 4, width // 8, 8)),
                ("default", "embedding0_input_0", rng.integers(1000, size=(batch, 8))),
                ("labels", "labels", labels),
                ("predictions", "predictions", labels),
                ("losses", "loss", loss * 0.99**step),
                ("metrics", "train-error", loss),
                ("trees", "trees/Node", np.arange(31)),
                *(("default", f"feature_importance/weight/f{n}", 0.2) for n in range(5)),
            ]
            for n in range(_LAYERS):
                before = draw(batch, width)
                saved += [
                    ("weights", f"layer{n}.weight", draw(width, width)),
                    ("gradients", f"gradient/layer{n}.weight", draw(width, width) * 0.01),
                    ("default", f"layer{n}.relu_input_0", before),
                    ("default", f"layer{n}.relu_output_0", np.maximum(before, 0)),
                    ("default", f"layer{n}.tanh_input_0", draw(batch, width)),
                ]
            hook.begin_step(modes.TRAIN)
            for collection, name, value in saved:
                hook.save_tensor(name, value, collection)
                total += np.asarray(value).nbytes
            if step % 4 == 3:
                hook.begin_step(modes.EVAL)
                hook.save_tensor("loss", loss * 0.99**step, "losses")
    return total


def read_all(folder: str) -> None:
    """Every value of every step, through a trial, with its checksum."""
    trial = create_trial(folder)
    tensors = {name: trial.tensor(name) for name in trial.tensor_names()}
    for step in trial.steps():
        for name in trial.tensor_names(step=step):
            tensors[name].value(step)


def check_all(folder: str, other: str) -> None:
    """Every tensor rule but the page. None may fire or lack data: that would spare it work."""
    big = "tensor_regex=^layer|^gradient|_input_0"
    parameters = {
        "ExplodingTensor": "collection_names=all",
        "AllZero": "collection_names=all",
        "UnchangedTensor": big,
        "TensorVariance": f"{big},min_threshold=1e-6,max_threshold=1e6",
        "SimilarAcrossRuns": f"other_trials={other}",
        "Overtraining": "delta=0,patience_train=2",
    }
    names = [rule.__name__ for rule in TENSOR_RULES if rule.__name__ != "CreateXgboostReport"]
    rules = [f"{name}:{parameters.get(name, '')}" for name in names]
    if wrong := [f for f in check(folder, rules) if f.status is not Status.NO_ISSUES_FOUND]:
        raise RuntimeError("\n".join(map(str, wrong)))


def _runs(settings: Settings, name: str, steps: int, width: int) -> tuple[str, str, int]:
    folder, other = (os.path.join(settings.folder, f"{name}{suffix}") for suffix in ("", "-other"))
    write_run(other, steps, width, seed=1)
    return folder, other, write_run(folder, steps, width)


def _against_reading(settings: Settings, label: str, steps: int, width: int) -> None:
    folder, other, size = _runs(settings, label.split()[0], steps, width)
    work: dict[str, Callable[[], object]] = {
        "read": partial(read_all, folder),
        "control": partial(read_all, folder),
        "rules": partial(check_all, folder, other),
    }
    times = interleave({k: partial(timed, w) for k, w in work.items()}, settings.rounds(9))
    slower = ratio(times["rules"], times["read"])
    report(f"{label}: {size / 1e9:.2f} GB in {steps} steps")
    report("  reading", estimate(times["read"][:, 0]).show("s"))
    report("  reading against itself", ratio(times["control"], times["read"]).show())
    report("  all tensor rules against reading", slower.show(digits=2), slower.at_most(3))
    tracemalloc.start()
    check_all(folder, other)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    report("  peak memory", f"{peak / 1e6:.0f} MB, {peak * steps / size:.1f} steps' worth")


def rules(settings: Settings) -> None:
    """All 21 tensor rules on a 1 GB run with weights of 1 MB, against reading it."""
    _against_reading(settings, "large tensors", steps=42, width=512)


def rules_small(settings: Settings) -> None:
    """The same with weights of 16 kB, where the work per tensor counts and not that per byte."""
    _against_reading(settings, "small tensors", steps=300, width=64)


def rules_scaling(settings: Settings) -> None:
    """All tensor rules on ten times the steps."""
    runs = {steps: _runs(settings, str(steps), steps, width=64)[:2] for steps in (100, 1000)}
    work = {str(steps): partial(timed, partial(check_all, *run)) for steps, run in runs.items()}
    times = interleave(work, settings.rounds(5))
    report("1,000 steps against 100", ratio(times["1000"], times["100"]).show(digits=1))


BENCHMARKS = [rules, rules_small, rules_scaling]
