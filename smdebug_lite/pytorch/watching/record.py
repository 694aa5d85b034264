"""All that is gathered about one training step, until it can be written."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import Layout
from smdebug_lite.pytorch.watching.activation_probe import ActivationSample
from smdebug_lite.pytorch.watching.clock import Times
from smdebug_lite.pytorch.watching.kept import KeptCalls
from smdebug_lite.pytorch.watching.probes import GradientNorms, UpdateProbe
from smdebug_lite.pytorch.watching.readings import is_ready, value_of


@dataclass(slots=True, eq=False)
class StepRecord:
    """Fields that hold readings may be late: see `readings`."""

    at: StepId
    time_us: int
    layout: Layout  # Of the parameters.
    kept: KeptCalls = field(default_factory=KeptCalls)
    losses: list[Any] = field(default_factory=list)
    passes: int = 0
    scaled: bool = False  # A GradScaler is at work.
    norms: GradientNorms | None = None
    norms_are_clipped: bool = False  # They were taken at the update, and not after backward.
    looked_finite: bool = False  # With no norms, one gradient was looked at.
    stale: dict[int, Any] = field(default_factory=dict)  # By optimizer number.
    # With other ranks: one parameter, and a sum over its own gradient in each pass.
    own_place: int = -1
    own_sums: list[Any] = field(default_factory=list)
    # Set by the update.
    optimizer: int | None = None
    updated_by: set[int] = field(default_factory=set)
    places: frozenset[int] = frozenset()
    learning_rate: Any = math.nan
    skipped: Any = False
    times: Times | None = None
    memory: tuple[float, float] = (math.nan, math.nan)
    update: UpdateProbe | None = None
    activations: ActivationSample | None = None
    examined: bool = False  # For values that are not finite.
    spike_checked: bool = False

    def loss(self) -> float:
        """The sum over the step's backward passes. Waits for it."""
        losses = self.losses
        if len(losses) == 1 and type(losses[0]) is float:
            return losses[0]
        return sum(map(value_of, losses)) if losses else math.nan

    def gradient_norm(self) -> float:
        """The global norm of what the step's optimizers hold. Waits for it."""
        return self.norms.total(self.places or None) if self.norms else math.nan

    def own_gradient_was_finite(self) -> bool | None:
        """Before any exchange with other ranks; None if it was not seen. Waits for it."""
        return all(value_of(total) == 0 for total in self.own_sums) if self.own_sums else None

    def has_norms_now(self) -> bool:
        """Whether `gradient_norm` would return at once."""
        return self.norms is None or is_ready(self.norms.reading)

    def is_ready(self) -> bool:
        """Whether all readings have arrived."""
        parts = (part.is_ready() for part in (self.times, self.update, self.activations) if part)
        readings = (*self.losses, *self.stale.values(), self.skipped, self.learning_rate)
        return self.has_norms_now() and all(map(is_ready, readings)) and all(parts)

    def forget_what_is_late(self) -> None:
        """The device hangs. Keep what has arrived."""
        self.losses = self.losses if all(map(is_ready, self.losses)) else []
        self.norms = self.norms if self.has_norms_now() else None
        self.skipped = self.skipped if is_ready(self.skipped) else False
        self.learning_rate = self.learning_rate if is_ready(self.learning_rate) else math.nan
        self.stale = {number: seen for number, seen in self.stale.items() if is_ready(seen)}
        self.update = self.activations = None
        if self.times:
            self.times.events = []  # The host's clock has them too.
