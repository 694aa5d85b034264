"""The flight recorder's way back to a Keras model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from smdebug_lite.capture.flight.model_access import Group, ModelAccess, Origin, Symptom
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.watching.origin import Investigation
from smdebug_lite.tensorflow.watching.probes import Probes
from smdebug_lite.tensorflow.watching.readings import Reading, kind_of


class KerasAccess(ModelAccess):
    """It is asked after the update, so it has only what the step has handed over."""

    probes: Probes  # Those of the model that trains, until `let_go`.

    def __init__(self) -> None:
        self.batch: Any = None  # That of the running call, if Python has it.
        self._last_shapes: list[list[int]] = []

    def let_go(self) -> None:
        """Hold nothing of the model."""
        self._last_shapes, self.batch = self.batch_shapes(), None
        vars(self).pop("probes", None)

    def batch_shapes(self) -> list[list[int]]:
        shapes = (getattr(leaf, "shape", None) for leaf in values.leaves(self.batch))
        return [list(shape) for shape in shapes if shape is not None] or self._last_shapes

    def tensors(self, step: Reading, before_update: bool, with_weights: bool) -> list[Group]:
        groups: list[Group] = [(step.batch_tensors(), True)]
        if kept := step.kept:
            probes = self.probes
            names = dict(zip(map(id, probes.parameters), probes.layout.layers, strict=True))
            for prefix, pairs in (("gradient/", kept.gradients), ("", kept.state)):
                named = {
                    prefix + names[id(v)]: values.as_numpy(a) for v, a in pairs if id(v) in names
                }
                groups.append((named, False))
        return groups

    def device_memory_bytes(self) -> float:
        return self.probes.device_memory_bytes()

    def gradient_norms(self, steps: Sequence[Reading]) -> tuple[Sequence[str], np.ndarray]:
        norms, parameters = (step.norms_by_variable() for step in steps), self.probes.parameters
        table = [[row.get(id(variable), math.nan) for variable in parameters] for row in norms]
        return self.probes.layout.layers, np.array(table, np.float32)

    def has_bad_gradient(self, step: Reading) -> bool:
        # A bad gradient has spoiled its weight by now, unless the scaler has skipped it.
        gradients = [gradient for _, gradient in step.kept.gradients] if step.kept else []
        return step.scaled or any(map(kind_of, gradients or self.probes.parameters))

    def origin(
        self, step: Reading, earlier: list[Reading], symptom: Symptom, seconds: float
    ) -> Origin:
        self.probes.update()
        return Investigation(self.probes, seconds).of(step, earlier[-1] if earlier else None)
