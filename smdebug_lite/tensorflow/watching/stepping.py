"""One step function of one model, and the means by which it can be watched without harm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import optimizers, values
from smdebug_lite.tensorflow.functions import StepFunctions, Tap
from smdebug_lite.tensorflow.graph_functions import TensorFlowStepFunctions, for_model
from smdebug_lite.tensorflow.watching.inside import Inside
from smdebug_lite.tensorflow.watching.outside import Outside


class _ReportingFunctions(TensorFlowStepFunctions):
    """Each of these functions also reports the step's vitals."""

    def __init__(self, inside: Inside, *arguments: Any) -> None:
        self._inside = inside
        super().__init__(*arguments)
        if not self.several:
            self.plain = self._build(getattr(self.model, f"{self.verb}_step")) or self.original

    def trace(self, data: Any) -> None:
        """Have the step traced, which builds the model, without running it."""
        if not self._eager:
            self._trace(self.plain, data)

    def _build(self, step: Any, single: bool = False) -> Any:
        built = super()._build(self._inside.around(step), single)
        return built and self._inside.unpacking(built)


class WatchedStep:
    """Has `inside` or `outside`. `wrapped` are the optimizers that the hook was given."""

    def __init__(
        self, model: Any, verb: str, original: Any, wrapped: list[Any], tap: Tap, faults: Faults
    ) -> None:
        self.model, self.trains, self.begun = model, verb == "train", False
        self.step = getattr(model, f"{verb}_step")
        self.find_optimizers: Callable[[], list[Any]] = list
        if self.trains:
            self.find_optimizers = lambda: optimizers.find(model, wrapped)
        self.inside: Inside | None = None
        self.outside: Outside | None = None
        self.probes: Any = None  # Those of the sampled steps, which live and die with this.
        self._arguments, self._faults = (model, verb, original, tap, faults), faults
        self.on_torch = not values.is_keras_2(model) and keras.backend.backend() == "torch"
        replicated = not self.on_torch and model.distribute_strategy.num_replicas_in_sync > 1
        # Keras 3 on TensorFlow with one replica, where a step takes a batch that we hand it.
        self.takes_batches = not (self.on_torch or values.is_keras_2(model) or replicated)
        self.functions: StepFunctions
        if not self.takes_batches:
            self._stay_outside(
                "Under tf-keras, on Keras' torch backend and with several replicas, watch records "
                "no gradients and no activations, and cannot replay a step to place a NaN."
            )
        elif model.jit_compile or hasattr(self.step, "python_function"):
            self._stay_outside(None)
        else:
            self.inside = Inside(model, model.steps_per_execution > 1, self.find_optimizers, faults)
            self.functions = _ReportingFunctions(self.inside, *self._arguments)
            if self.functions.plain is original:
                self._stay_outside(None)

    def begin(self, data: Any) -> None:
        """Before the first step: make sure that our function can stand in for Keras' own."""
        self.begun = True
        if self.inside is None or not isinstance(self.functions, _ReportingFunctions):
            return
        try:
            self.functions.trace(data)
        except Exception:  # If the job is to blame, its own function now fails in its own words.
            return self._stay_outside(None)
        # Seeded `tf.random` operations count their calls per function, and Keras' may have run.
        trained = (values.as_numpy(o.iterations) for o in optimizers.find(self.model, ()))
        if self.inside.draws and (not self.trains or any(trained)):
            self._stay_outside(None)

    def _stay_outside(self, notice: str | None) -> None:
        self.functions = for_model(*self._arguments)
        self.inside = None
        self.outside = Outside(self.functions, self.find_optimizers())
        if notice and self.trains:
            self._faults.notice("outside", notice)
