"""The probes of a step that is due, within the budget; and writing steps whose values come late."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smdebug_lite.capture.flight import memory
from smdebug_lite.capture.flight.budget import ACTIVATIONS, GRADIENTS, PARAMETERS
from smdebug_lite.capture.flight.flight import Flight
from smdebug_lite.core.faults import Faults
from smdebug_lite.pytorch.models import Home, Models
from smdebug_lite.pytorch.watching.activation_probe import ActivationProbe
from smdebug_lite.pytorch.watching.late_values import Reader, is_ready, value_of
from smdebug_lite.pytorch.watching.probes import (
    GradientNorms,
    Holder,
    Inventory,
    UpdateProbe,
    is_measurable,
)
from smdebug_lite.pytorch.watching.record import DeviceTimer, TorchStep
from smdebug_lite.torch_runtime import device, sharding
from smdebug_lite.torch_runtime.device import Stopwatch

MAX_TURNS = 4
_MAX_LATE_STEPS, _STEPS_PER_LOOK = 64, 256
_MAX_LATE_EVALUATIONS = 1000
# At the end, for a device to come to the last readings. Behind a hung collective it never does.
_CLOSING_SECONDS = 1.5
# Rough costs for each parameter, by which a probe's first run is held back in a huge model.
_GUESSES = {GRADIENTS: 2e-6, PARAMETERS: 25e-6, ACTIVATIONS: 15e-6}
_ELEMENT_SECONDS = 5e-10  # On a CPU.


class Measuring:
    """The adapter reads `witnesses` and the rooms on each step, and calls the rest."""

    def __init__(self, flight: Flight, models: Models, faults: Faults) -> None:
        self.inventory = Inventory(models, fingerprints=flight.has_peers)
        self.reader, self.timer = Reader(flight.incidents), DeviceTimer(flight.clock)
        self.activations = ActivationProbe(models, self.reader, faults)
        self.probing = False  # Activations are being taken.
        self.accelerators: list[torch.device] = []
        # For each optimizer, a small parameter that gets gradients.
        self.witnesses: dict[int, Home] = {}
        self.batch_room = self.earlier_batch_room = self._sample_room = 0
        self._flight, self._budget, self._models = flight, flight.budget, models
        self._late: deque[TorchStep] = deque()
        self._evaluations: deque[tuple[int, int, Any, int, str]] = deque()
        self._timed: deque[tuple[str, Stopwatch]] = deque()
        self._probing = self._updating = Stopwatch(None)
        self._hooking_seconds = 0.0
        self._look_again_at = 0

    def begin(self, step: TorchStep, see_activations: bool) -> None:
        """A step that is due begins."""
        start, flight = perf_counter(), self._flight
        if self._is_due(PARAMETERS, step):
            self._models.look_for_changes()
        if self.take_in_changes():
            self._budget.charge(perf_counter() - start)
        if flight.steps_seen >= self._look_again_at:
            self._look_at_devices()
        flight.look(step.at)
        step.due = True
        if see_activations and self._is_due(ACTIVATIONS, step):
            self._probing = Stopwatch(self.timer.device)
            with self._probing:
                self.activations.begin(self._probing)
            self.probing, self._hooking_seconds = True, self._probing.host_seconds

    def take_in_changes(self) -> bool:
        """Follow the models, and say whether they have changed."""
        if changed := self.inventory.update():
            self.witnesses.clear()
            self._guess_costs()
            self._flight.use_layout(self.inventory.step_layout)
            self._look_again_at = 0
        return changed

    def stop_probing(self, step: TorchStep | None) -> None:
        """The step's first call has returned. Call it while `probing`."""
        if step:
            step.probe_seconds = self._probing.host_seconds - self._hooking_seconds
            with self._probing:
                step.activations = self.activations.end()
            self._spent(ACTIVATIONS, self._probing)
        self.probing = False

    def wants_gradients(self, step: TorchStep) -> bool:
        """Whether their norms are due on this step, for themselves or for the table."""
        return self._is_due(GRADIENTS, step) or self._is_due(PARAMETERS, step)

    def measure_gradients(self, step: TorchStep, scale: Any) -> None:
        """`scale` is the loss scale that they still carry, or None."""
        stopwatch = Stopwatch(self.timer.device)
        with stopwatch:
            step.norms = self.norms_at(range(len(self.inventory.homes)), scale)
        self._spent(GRADIENTS, stopwatch)

    def norms_at(self, places: Sequence[int], scale: Any = None) -> GradientNorms:
        """Those of the gradients at these places."""
        inventory = self.inventory
        parameters = dict(zip(places, map(inventory.parameter, places), strict=True))
        return GradientNorms.measure(parameters, scale, self.reader, inventory.layout.parts)

    def measure_before_update(self, step: TorchStep, with_gradients: bool = True) -> None:
        """On a step that is due."""
        sampled = self._is_due(PARAMETERS, step)
        if with_gradients and step.norms is None and self.wants_gradients(step):
            self.measure_gradients(step, step.gradient_scale)
            step.norm_after_clipping = True
        if sampled:
            self._updating, inventory = Stopwatch(self.timer.device), self.inventory
            with self._updating:
                parameters, layout = inventory.parameters(), inventory.layout
                step.update = UpdateProbe(parameters, self.reader, layout, self._sample_room)

    def choose_witness(self, number: int, holder: Holder) -> None:
        """The smaller of the first layer's two, unless both are large."""
        homes = self.inventory.homes
        gradients = ((place, homes[place].gradient()) for place in sorted(holder.places))
        dense = [
            (g.numel(), place)
            for place, g in gradients
            if g is not None and not g.is_sparse and is_measurable(g) and g.numel()
        ]
        if dense:
            first = min(dense[:2])
            self.witnesses[number] = homes[(first if first[0] <= 1 << 14 else min(dense))[1]]

    def learning_rate(self, groups: list[dict[str, Any]]) -> Any:
        """The highest; or the first, if it is a tensor."""
        rates: list[Any] = [group.get("lr") for group in groups]
        if isinstance(rates[0], Tensor):
            return self.reader.number(rates[0])
        return math.nan if None in rates else float(max(rates))

    def end(self, step: TorchStep) -> None:
        """A step is over. Write it, and earlier ones, as far as their readings have come."""
        self._late.append(step)  # First, since Ctrl-C may land in what follows.
        if step.update:
            if step.layout is self.inventory.layout:
                with self._updating:
                    step.update.after_update(self.inventory.parameters())
            self._spent(PARAMETERS, self._updating)
        self.write(wait=False)

    def add_evaluation(self, global_step: int, loss: Tensor, rows: int, split: str) -> None:
        """Record an evaluation's loss, after the latest training step."""
        if (own := sharding.if_local(loss)) is not None:
            after = self._flight.incidents.step
            self._evaluations.append((global_step, after, self.reader.read(own), rows, split))
        self.write(wait=len(self._evaluations) > _MAX_LATE_EVALUATIONS)

    def write(self, wait: bool) -> None:
        """Hand over what has arrived; with `wait`, everything."""
        late, evaluations = self._late, self._evaluations
        wait = wait or self.reader.is_plain
        while late and (wait or len(late) > _MAX_LATE_STEPS or late[0].is_ready()):
            step, seen = late.popleft(), self._flight.steps_seen
            try:
                self._write(step)
            except KeyboardInterrupt:
                if self._flight.steps_seen == seen:
                    late.appendleft(step)
                raise
        while evaluations and (wait or is_ready(evaluations[0][2])):
            global_step, after, loss, rows, split = evaluations.popleft()
            self._flight.add_evaluation(global_step, after, value_of(loss), rows, split)
        while self._timed and self._timed[0][1].is_ready():
            probe, stopwatch = self._timed.popleft()
            self._budget.spent(probe, stopwatch.seconds())

    def finish(self, unfinished: TorchStep | None) -> None:
        """The job is over. Write all that there is, and look at its last step."""
        where = self.timer.device
        if not (has_come := where is None or device.catches_up(where, _CLOSING_SECONDS)):
            for step in self._late:
                step.forget_what_is_late()
            self._evaluations = deque(row for row in self._evaluations if is_ready(row[2]))
        self.write(wait=True)
        if has_come and unfinished:
            unfinished.read_loss()
            unfinished.read_norm()
        if has_come:
            began = unfinished and (unfinished.has_loss or unfinished.calls)
            self._flight.anomalies.examine_last(unfinished if began else None)

    def remove(self) -> None:
        """Take any hooks off."""
        self.probing = False
        self.activations.abandon()

    def _is_due(self, probe: str, step: TorchStep) -> bool:
        return self._budget.due(probe, step.at.mode_step, self._flight.turns)

    def _guess_costs(self) -> None:
        sizes = self.inventory.layout.sizes
        for probe, seconds in _GUESSES.items():
            reads = probe == PARAMETERS and not self.inventory.accelerators()
            self._budget.expect(probe, seconds * len(sizes) + reads * _ELEMENT_SECONDS * sum(sizes))

    def _look_at_devices(self) -> None:
        """Often at first, while the job's peak of memory grows."""
        seen = self._flight.steps_seen
        self._look_again_at = seen + min(seen + 1, _STEPS_PER_LOOK)
        self.accelerators = self.inventory.accelerators()
        known = [*self.accelerators, torch.device("cpu")][0]
        self.timer.use(known if known.type in device.drivers else None)
        self.reader.is_plain &= not self.accelerators
        self.inventory.find_pieces(self.inventory.parameters())
        # That waits for a device, which the first steps of a job do anyway.
        if (
            self.reader.is_plain or not seen or seen > _STEPS_PER_LOOK
        ) and self._budget.can_afford():
            self._flight.anomalies.check_state(self._flight.incidents.step)
        allowance = device.memory_allowance(self.timer.device)
        parts = memory.BATCH_PART, memory.EARLIER_BATCH_PART, memory.SAMPLES_PART
        self.batch_room, self.earlier_batch_room, self._sample_room = (
            int(part * allowance) for part in parts
        )

    def _spent(self, probe: str, stopwatch: Stopwatch) -> None:
        if self.timer.device is None:
            self._budget.spent(probe, stopwatch.seconds())
        else:
            self._timed.append((probe, stopwatch))

    def _write(self, step: TorchStep) -> None:
        flight = self._flight
        step.read_all()
        pieces = self.inventory.pieces if step.layout is self.inventory.layout else []
        if pieces and step.gradient_norm != math.inf:  # A rank's part is not the whole.
            step.gradient_norm = math.nan
        if step.update and step.layout is self.inventory.layout:
            norms = step.norms.by_place() if step.norms else {}
            table = step.update.table(norms, step.places, self.inventory.held_by_any())
            table[pieces, :2] = np.where(np.isinf(table[pieces, :2]), np.inf, np.nan)
            table[pieces, 5:] = np.nan
            flight.add_layers(step.layout, step, table)
        step.update = None
        if sample := step.activations:
            flight.add_layers(self.activations.layout(sample), step, sample.table())
        step.activations = None
        if step.norm_is_unjudged:
            flight.anomalies.look_for_spike(step, math.nan, step.gradient_norm, False)
        flight.end_step(step)
