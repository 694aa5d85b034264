"""Vitals of a step that is left exactly as Keras built it: what its variables show around it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import batch_loss, optimizers, values
from smdebug_lite.tensorflow.functions import StepFunctions
from smdebug_lite.tensorflow.watching.readings import Reading


class Outside:
    """For one model's training or evaluation."""

    def __init__(self, functions: StepFunctions, found: list[Any]) -> None:
        self._model, self._optimizers = functions.model, found
        self._can_be_exact = not functions.replicated and functions.is_stock
        self._scalers = [o for o in self._optimizers if optimizers.inner(o) is not o]
        self._reading = Reading()
        self._scales: list[float] = []
        self._totals: tuple[float, float] | None = None

    def before(self, exact: bool) -> bool:
        """Call before the step. True if it is to go through `run`, which needs it `exact`."""
        rates = [_number(optimizers.learning_rate(o)) for o in self._optimizers]
        reading = self._reading = Reading()
        reading.learning_rate, reading.scaled = max(rates, default=math.nan), bool(self._scalers)
        self._scales = self._read_scales()
        exact = exact and self._can_be_exact
        self._totals = None if exact else batch_loss.totals(self._model)
        return exact

    def run(self, step: Callable[[], Any], faults: Faults) -> Any:
        """Run the step, with the running total of the loss set aside."""
        logs, loss = batch_loss.run(self._model, step, faults)
        self._reading.set_loss(None if loss is None else float(loss))
        return logs

    def take(self) -> Reading:
        """Call after the step. Of a call with several, the loss is their mean."""
        reading = self._reading
        if self._totals is not None:
            reading.set_loss(batch_loss.since(self._model, self._totals))
        scales = zip(self._read_scales(), self._scales, strict=True)
        reading.skipped = any(after < before for after, before in scales)
        return reading

    def _read_scales(self) -> list[float]:
        return [
            _number(o.scale_loss(1.0) if hasattr(o, "scale_loss") else o.loss_scale)
            for o in self._scalers
        ]


def _number(value: Any) -> float:
    return float(values.as_numpy(value))
