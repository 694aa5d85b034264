"""The step functions that stand in for Keras' own, for one model in one mode."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

from smdebug_lite.capture.plan import Plan
from smdebug_lite.core.faults import Faults
from smdebug_lite.tensorflow import batch_loss
from smdebug_lite.tensorflow.executions import (
    Execution,
    Piece,
)
from smdebug_lite.tensorflow.taps import Caught, Taps, may_want

Optimizers = Callable[[], list[Any]]


class Tap(Protocol):
    """Attaches taps for the length of a `with` block: to layers, and with a batch to the rest."""

    def __call__(
        self, plan: Plan, batch: Any, layers: bool = True
    ) -> contextlib.AbstractContextManager[Taps]: ...


class StepFunctions:
    """On PyTorch, where a step runs as Python and taps need no other function."""

    def __init__(self, model: Any, verb: str, original: Any, tap: Tap, faults: Faults) -> None:
        self.model, self.verb, self.original = model, verb, original
        self.plain = original  # For steps that need nothing from inside.
        self.ready = True  # Else `prepare` must see a batch first.
        self.replicated = self.across_workers = False
        self.is_stock = batch_loss.is_stock(model, verb)
        self.several = (model.steps_per_execution or 1) > 1
        self._tap, self._faults = tap, faults

    @property
    def can_tap(self) -> bool:
        """Whether anything can be had from inside a step."""
        return True

    def execution(self, data: Any) -> Execution:
        """The batches that Keras has passed."""
        return Execution(data)

    def prepare(self, piece: Piece, plan: Plan, optimizers: Optimizers) -> None:
        """Get ready for whatever steps of this plan may ask for."""

    def do_without(self, plan: Plan, cause: str) -> None:
        """Say why nothing is saved from inside the step, if the plan wants any of that."""
        if may_want(plan):
            self._faults.notice(
                "no taps", f"Gradients, activations and batches are not saved, because {cause}."
            )

    def rehearse(self, piece: Piece, plan: Plan) -> Caught:
        """What the plan wants and is taken before the step, not from it."""
        return {}

    def report_failure(self, plan: Plan) -> None:
        """Say if taps have failed. For after a step, which shows that the job is not to blame."""

    def should_tap(self, plan: Plan) -> bool:
        """Whether this step must run with taps, or may as well."""
        return not self.model.jit_compile or may_want(plan)

    def run_tapped(self, piece: Piece, plan: Plan) -> tuple[Any, Caught]:
        """Run one step. Returns what Keras' own function would, and what was caught."""

        def function(batches: list[Any]) -> tuple[Any, Caught]:
            with self._uncompiled(), self._tap(plan, batches[0]) as taps:
                result = self.original(batches)
            return result, (taps and self._faults.attempt(taps.caught)) or {}

        return piece(function)

    def _uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        if self.model.jit_compile:
            return sys.modules["torch"].compiler.set_stance("force_eager")
        return contextlib.nullcontext()
