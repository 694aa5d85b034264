"""The batch's own loss, from a step function that returns only the epoch's running mean.

The difference of two running totals would lose a digit for each tenfold of steps, and all of them
after a NaN. So the total is set aside for one step and then put back, with the very addition that
Keras would have made. That needs no second step function, and so no second compilation.

On several replicas the totals are shared inside the step, so they must stay as they are, and the
difference has to do.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import values

_READERS = ("compute_metrics", "get_metrics_result", "metrics")


def is_stock(model: Any, verb: str) -> bool:
    """Whether Keras' own code makes the logs. A user's could derive others from the total."""
    for name in (f"{verb}_step", f"make_{verb}_function", *_READERS):
        owner = next((kind for kind in type(model).__mro__ if name in vars(kind)), object)
        ours = owner.__module__.partition(".")[0] in ("keras", "tf_keras")
        if not ours or name in vars(model):
            return False
    return True


def run(model: Any, step: Callable[[], Any], faults: Faults) -> tuple[Any, np.ndarray | None]:
    """Run the step. Returns its logs, as they would have been, and its loss."""
    aside = faults.attempt(_set_aside, model)
    if not aside:
        logs = step()
        is_first = aside is not None and "loss" in logs  # Then the mean is this batch's loss.
        return logs, faults.attempt(values.as_numpy, logs["loss"]) if is_first else None
    try:
        logs = step()
    finally:
        mean, loss = faults.attempt(_put_back, *aside) or (None, None)
    return logs if mean is None else {**logs, "loss": mean}, loss


def _set_aside(model: Any) -> tuple[Any, ...]:
    tracker = _tracker(model)
    total, count = _read(tracker) if tracker else (0, 0)
    if not count:
        return ()
    values.write(tracker.total, np.zeros_like(total))
    return tracker, total, count


def _put_back(tracker: Any, total: np.ndarray, count: np.ndarray) -> tuple[Any, np.ndarray]:
    added, new_count = _read(tracker)
    with np.errstate(all="ignore"):
        total = np.asarray(total + added)
        values.write(tracker.total, total)
        return _mean(tracker, total, new_count), added / (new_count - count)


def totals(model: Any) -> tuple[float, float]:
    """The running sum of the loss and its count, on this worker's replicas."""
    tracker = _tracker(model)
    total, count = _read(tracker) if tracker else (0, 0)
    return float(total), float(count)


def since(model: Any, before: tuple[float, float]) -> float | None:
    """The mean loss of the steps since these `totals`, if that can be told."""
    total, count = totals(model)
    known = math.isfinite(before[0]) and count > before[1]
    return (total - before[0]) / (count - before[1]) if known else None


def _tracker(model: Any) -> Any:
    named = (metric for metric in model.metrics if metric.name == "loss")
    return next((metric for metric in named if values.is_a(metric, "Mean")), None)


def _mean(tracker: Any, total: np.ndarray, count: np.ndarray) -> Any:
    """`tracker.result()`, which takes half a millisecond on TensorFlow."""
    if type(tracker).__name__ != "Mean" or values.is_torch(values.inner(tracker.total)):
        return tracker.result()
    return sys.modules["tensorflow"].constant(total / count)


def _read(tracker: Any) -> tuple[np.ndarray, np.ndarray]:
    return values.as_numpy(tracker.total), values.as_numpy(tracker.count)
