"""Vitals as TensorBoard curves against the training step, thinned as the run grows."""

from __future__ import annotations

import math

import numpy as np

from smdebug_lite.core.vitals import EVALUATION, FINGERPRINT, PART_OF, STEPS, Layout
from smdebug_lite.storage.tensorboard import TensorBoardFile

# Each doubling of the run's length gets this many points.
_STEP_POINTS = 256
_LAYER_POINTS = 8

_GROUPS = {"seconds": "time", "bytes": "memory"}
_NOT_DRAWN = {"has_loss", "optimizer", "trainable", "optimized", "input_dead", "input_saturated"}
_NOT_DRAWN |= {"norm_after_clipping", FINGERPRINT, *PART_OF.values()}
# Each curve's point holds the job's GIL for some microseconds.
_MAX_LAYERS = 1000


class VitalsCurves:
    """For the writer's thread."""

    def __init__(self, folder: str) -> None:
        self._file = TensorBoardFile(folder)
        self._next_step: dict[str, float] = {}

    def add(self, layout: Layout, rows: np.ndarray) -> None:
        """Draw some of these rows. Of those left out, the highest loss is drawn too."""
        values = rows["values"]
        if layout.table == EVALUATION:
            for step in np.unique(rows["step"]):
                own = rows[rows["step"] == step]
                self._draw(own[-1], ["vitals/evaluation_loss"], [own["values"].mean()])
            return
        points = _STEP_POINTS if layout.table == STEPS else _LAYER_POINTS
        highest = values[:, 0].argmax() if layout.table == STEPS else None
        drawn = [n for n, column in enumerate(layout.columns) if column not in _NOT_DRAWN]
        tags = None
        for number, step in enumerate(rows["step"].tolist()):
            if step >= self._next_step.get(layout.table, 0) or number == highest:
                self._next_step[layout.table] = step + step // points
                tags = tags or _tags(layout, [layout.columns[n] for n in drawn])
                shown = values[number][:_MAX_LAYERS] if layout.layers else values[number]
                self._draw(rows[number], tags, shown[..., drawn].ravel().tolist())

    def flush(self) -> None:
        """Write what was added."""
        self._file.flush()

    def _draw(self, row: np.void, tags: list[str], values: list[float]) -> None:
        measured = {
            tag: value
            for tag, value in zip(tags, values, strict=True)
            if not math.isnan(value) or tag == "vitals/loss"
        }
        self._file.add_scalars(measured, int(row["step"]), row["time_us"] / 1e6)


def _tags(layout: Layout, columns: list[str]) -> list[str]:
    if not layout.layers:
        return [f"{_GROUPS.get(c.rpartition('_')[2], 'vitals')}/{c}" for c in columns]
    layers = layout.layers[:_MAX_LAYERS]
    return [f"{layout.table}_{column}/{layer}" for layer in layers for column in columns]
