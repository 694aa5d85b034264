"""Looking closely when a step turns bad: a value that is not finite, or a spike."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable
from time import perf_counter

import numpy as np

from smdebug_lite.capture.flight import memory
from smdebug_lite.capture.flight.flight import Flight
from smdebug_lite.capture.flight.triggers import CoolDown
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.clock import now_us
from smdebug_lite.pytorch import device, sharding
from smdebug_lite.pytorch.models import Models
from smdebug_lite.pytorch.watching.activation_probe import ActivationProbe
from smdebug_lite.pytorch.watching.clock import PhaseClock
from smdebug_lite.pytorch.watching.inventory import Inventory
from smdebug_lite.pytorch.watching.origin import BEGAN_HERE, Investigation, Origin
from smdebug_lite.pytorch.watching.probes import is_measurable
from smdebug_lite.pytorch.watching.provenance import kind_of
from smdebug_lite.pytorch.watching.record import StepRecord
from smdebug_lite.pytorch.watching.replay import Limits

# GradScaler skips a bad step, which is then no harm. So many in a row mean that the job is stuck.
_SCALED_LOSSES = 5
_SCALED_GRADIENTS = 30

_STEPS_KEPT = 16
_BATCHES_KEPT = 2
# At the job's end, for a look at all weights.
_LAST_LOOK_SECONDS = 1.0


class Anomalies:
    """`open_step` gives the current step, for captures to be saved into."""

    def __init__(
        self,
        flight: Flight,
        clock: PhaseClock,
        models: Models,
        inventory: Inventory,
        activations: ActivationProbe,
        open_step: Callable[[], OpenStep | None],
    ) -> None:
        self.busy = False  # A replay is running, and the job's events are not its own.
        self._flight, self._models, self._inventory = flight, models, inventory
        self._clock, self._most_seconds = clock, math.inf
        self._activations, self._open_step = activations, open_step
        self._earlier: deque[StepRecord] = deque(maxlen=_STEPS_KEPT)
        self._cool_down = CoolDown()
        self._recovered, self._bad_step = True, -1
        self._bad_losses = self._skips = 0
        self._held: Origin | None = None

    def examine(self, record: StepRecord) -> None:
        """Check the loss, waiting for it, and the gradients if their norms are here."""
        if record.examined or not record.losses:
            return
        if not math.isfinite(record.loss()):
            record.examined = True
            if not record.scaled:
                self._report(self._investigate(record, Investigation.of_loss))
                return
            self._bad_losses += 1
            if self._bad_losses == 1 and self._flight.budget.can_afford():
                self._hold(self._investigate(record, Investigation.of_loss))
            elif self._bad_losses == _SCALED_LOSSES:
                self._report(self._held or self._investigate(record, Investigation.of_loss))
            return
        self._bad_losses, self._held = 0, None
        if record.norms and record.has_norms_now() and record.gradient_norm() == math.inf:
            counts = not record.scaled or self._skips == _SCALED_GRADIENTS
            if counts and self._recovered and self._has_bad_gradient():
                record.examined = True
                self._report(self._investigate(record, Investigation.of_gradients))

    def examine_unfinished(self, record: StepRecord | None) -> None:
        """At the job's end: the script may have stopped at a NaN that we have not seen."""
        self._most_seconds = _LAST_LOOK_SECONDS
        if record and record.losses:
            self.examine(record)
        elif record and record.kept.calls:
            origin = self._investigate(record, Investigation.of_loss)
            if origin and origin.incident.phase not in ("loss", "unknown"):
                self._report(origin)
        elif self._earlier:
            self._report(self._investigate(self._earlier[-1], Investigation.of_spoiled_weights))

    def look_for_spike(self, record: StepRecord, before_update: bool) -> None:
        """Call before the update; and afterwards, in case the gradients' norms come late."""
        record.spike_checked = not record.norms or record.has_norms_now()
        loss = record.loss() if before_update else math.nan
        norm = record.gradient_norm() if record.norms and record.spike_checked else math.nan
        step, of_shards = record.at.mode_step, record.layout.parts > 1
        incident = self._flight.spike(step, record.optimizer or 0, loss, norm, of_shards)
        if incident is None:
            return
        named = zip(self._inventory.layout.layers, self._inventory.parameters(), strict=True)
        wanted = before_update and not self._flight.is_follower  # The first rank has the same.
        weights = {name: p for name, p in named if wanted and is_measurable(p)}
        gradients = {f"gradient/{n}": p.grad for n, p in weights.items() if p.grad is not None}
        batch = record.kept.batch(with_locals=before_update)
        self._flight.report(
            incident, self._open_step(), (batch, True), (gradients, False), (weights, False)
        )

    def step_ended(self, record: StepRecord) -> None:
        """The update is done."""
        self._earlier.append(record)
        if len(self._earlier) > _BATCHES_KEPT:
            self._earlier[-_BATCHES_KEPT - 1].kept.calls.clear()

    def step_read(self, record: StepRecord, loss: float, norm: float, skipped: bool) -> None:
        """All of a step's readings have arrived."""
        self._skips = self._skips + 1 if skipped else 0
        if not self._recovered and math.isfinite(loss) and norm != math.inf:
            self._recovered = record.at.mode_step > self._bad_step
        if not record.spike_checked:
            self.look_for_spike(record, before_update=False)

    def let_go(self) -> None:
        """Hold no tensors."""
        self._earlier.clear()
        self._held = None

    def _hold(self, origin: Origin | None) -> None:
        """Keep it for some steps, with those of its tensors that there is room for."""
        self._held, room = origin, memory.EARLIER_BATCH_PART
        if origin:
            room *= device.memory_allowance(self._clock.device)
            device.keep_from_children(origin)
            sizes = (sum(map(memory.dense_bytes, tensors.values())) for tensors, _ in origin.groups)
            totals = list(itertools.accumulate(sizes))
            origin.groups = [g for g, n in zip(origin.groups, totals, strict=True) if n <= room]

    def _has_bad_gradient(self) -> bool:
        """A norm overflows sooner than the values do."""
        gradients = (sharding.local(p.grad) for p in self._inventory.parameters())
        return any(kind_of(g.detach()) for g in gradients if g is not None and is_measurable(g))

    def _investigate(
        self, record: StepRecord, question: Callable[[Investigation], Origin | None]
    ) -> Origin | None:
        # Until the job has recovered it is the same fault; and replays are costly.
        if not self._recovered or self._cool_down.is_on(record.at.mode_step):
            return None
        self.busy, budget, start = True, self._flight.budget, perf_counter()
        try:
            seconds = budget.seconds_for_incident((now_us() - record.time_us) / 1e6)
            limits = Limits(self._clock.device, min(seconds, self._most_seconds))
            known = self._inventory, self._models, self._activations.order, self._flight.has_peers
            return question(Investigation(record, list(self._earlier), *known, limits))
        finally:
            self.busy = False
            budget.charge(perf_counter() - start)

    def _report(self, origin: Origin | None) -> None:
        if origin is None:
            return
        self._recovered, self._bad_step = False, self._flight.step
        self._cool_down.allows(self._bad_step)
        if origin.incident.evidence.get(BEGAN_HERE) is False:
            self._flight.report(origin.incident)
            return
        layout = self._inventory.layout
        steps = [r for r in self._earlier if r.layout is layout]
        norms = np.full((len(steps), len(layout.layers)), np.nan, np.float32)
        for row, record in zip(norms, steps, strict=True):
            by_place = record.norms.by_place() if record.norms else {}
            row[list(by_place)] = list(by_place.values())
        history = {
            "history/steps": np.array([record.at.mode_step for record in steps], np.int64),
            "history/losses": np.array([record.loss() for record in steps]),
            "history/parameters": np.array(layout.layers),
            "history/gradient_norms": norms,
        }
        groups = [*origin.groups, (history if steps else {}, False)]
        self._flight.report(origin.incident, self._open_step(), *groups)
