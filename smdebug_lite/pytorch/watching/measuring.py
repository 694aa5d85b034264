"""Filling each training step's record, within the budget, and writing it once it is whole."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from smdebug_lite.capture.flight import memory
from smdebug_lite.capture.flight.budget import ACTIVATIONS, GRADIENTS, PARAMETERS
from smdebug_lite.capture.flight.flight import Flight
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import StepVitals
from smdebug_lite.pytorch import device, sharding
from smdebug_lite.pytorch.device import Late, Stopwatch
from smdebug_lite.pytorch.internals import backward_id
from smdebug_lite.pytorch.models import Models
from smdebug_lite.pytorch.watching.activation_probe import ActivationProbe
from smdebug_lite.pytorch.watching.anomalies import Anomalies
from smdebug_lite.pytorch.watching.clock import PhaseClock
from smdebug_lite.pytorch.watching.inventory import Holder, Inventory
from smdebug_lite.pytorch.watching.kept import KeptCall
from smdebug_lite.pytorch.watching.own_gradient import OwnGradient
from smdebug_lite.pytorch.watching.probes import GradientNorms, UpdateProbe, is_measurable
from smdebug_lite.pytorch.watching.readings import Reader, is_ready, value_of
from smdebug_lite.pytorch.watching.record import StepRecord

_MAX_LATE_STEPS = 64
_MAX_LATE_EVALUATIONS = 1000
_MAX_LOSSES = 1024
_MAX_TURNS = 4
# At the end, for a device to come to the last readings. Behind a hung collective it never does.
_CLOSING_SECONDS = 1.5
# Rough costs for each parameter, by which a probe's first run is held back in a huge model.
_GUESSES = {GRADIENTS: 2e-6, PARAMETERS: 25e-6, ACTIVATIONS: 15e-6}
_ELEMENT_SECONDS = 5e-10  # On a CPU.


class Measuring:
    """The watcher calls it as the job's events come, within the clock's pauses."""

    def __init__(
        self,
        flight: Flight,
        clock: PhaseClock,
        models: Models,
        open_step: Callable[[], OpenStep | None],
        faults: Faults,
    ) -> None:
        self.record: StepRecord | None = None
        self.probing = False  # Activations are being taken.
        self.inventory = Inventory(models, fingerprints=flight.has_peers)
        self._flight, self._budget, self._clock, self._models = flight, flight.budget, clock, models
        self._reader = Reader()
        self._activations = ActivationProbe(models, self._reader, faults)
        self.anomalies = Anomalies(
            flight, clock, models, self.inventory, self._activations, open_step
        )
        self._own: OwnGradient | None = None
        if flight.has_peers:
            self._own = OwnGradient(self.inventory, self._reader, self._on_own_sum, faults)
        self._late: deque[StepRecord] = deque()
        self._evaluations: deque[tuple[int, int, Any]] = deque()
        self._timed: deque[tuple[str, Stopwatch]] = deque()
        self._probing = self._updating = Stopwatch(None)
        self._hooking_seconds = 0.0
        self._accelerators: list[torch.device] = []
        self._allowance = self._look_again_at = 0
        self._passes_expected = 1
        self._examined = False  # The anomalies have seen all that the latest pass gave.
        self._scale: Tensor | None = None
        # For each optimizer, the place of a small parameter that gets gradients.
        self._witnesses: dict[int, int] = {}
        self._turns = 1

    def begin(self, at: StepId, time_us: int, see_activations: bool) -> StepRecord:
        """A training step begins."""
        step = self._reader.step = self._flight.step = at.mode_step
        start = perf_counter()
        if self._budget.due(PARAMETERS, step):
            self._models.look_for_changes()
        if changed := self.inventory.update():
            self._witnesses.clear()
            self._guess_costs()
            self._budget.charge(perf_counter() - start)
        if changed or self._flight.steps_seen >= self._look_again_at:
            self._look_at_devices()
        record = self.record = StepRecord(at, time_us, self.inventory.layout)
        self._flight.batch_shapes = record.kept.shapes
        if see_activations and self._budget.due(ACTIVATIONS, step, self._turns):
            self._probing = Stopwatch(self._clock.device)
            with self._probing:
                self._activations.begin(self._probing)
            self.probing, self._hooking_seconds = True, self._probing.host_seconds
        return record

    def keep_call(self, record: StepRecord, name: str, module: Any, args: Any, kwargs: Any) -> None:
        """A model is about to run. `module` is a weak reference to it."""
        call = KeptCall(name, module, args, kwargs, self._accelerators)
        record.kept.add(call, int(memory.BATCH_PART * self._allowance))

    def stop_probing(self) -> None:
        """The step's first call has returned. Call it while `probing`."""
        if self.record:
            self._clock.charge_recorder(self._probing.host_seconds - self._hooking_seconds)
            with self._probing:
                self.record.activations = self._activations.end()
            self._spent(ACTIVATIONS, self._probing)
            self.probing = False

    def backward_begins(
        self, record: StepRecord, loss: Tensor | None, scale: Tensor | None, afresh: bool
    ) -> None:
        """`loss` is unscaled. `afresh`: the earlier passes were for some other model's update."""
        if self.probing:
            self.stop_probing()
        left = {}
        for number, place in self._witnesses.items():
            if (gradient := self.inventory.gradient(place)) is not None:
                left[number] = gradient
        # Gradients that are cleared within a step went unused, and their loss with them.
        if afresh or (record.passes and self._witnesses and not left):
            record.losses, record.passes, record.examined, record.stale = [], 0, False, {}
        if left and not record.passes:
            record.stale = {number: self._reader.read(g.any()) for number, g in left.items()}
        record.passes += 1
        record.scaled, self._scale, record.norms = scale is not None, scale, None
        self._examined = False
        if loss is not None and type(loss) is not Tensor:
            loss = sharding.if_local(loss.detach())
        if loss is not None and len(record.losses) < _MAX_LOSSES:
            record.losses.append(self._reader.number(loss))
        if self._own:
            self._own.backward_begins()

    def expect_no_more_passes(self) -> None:
        """The running backward pass is its step's last, though the step before had more."""
        self._passes_expected = 1

    def backward_ended(self, record: StepRecord) -> None:
        """Look at the gradients before the script clips them, which spreads a NaN to all."""
        step, losses = record.at.mode_step, record.losses
        now = self._clock.device is None and (not losses or type(losses[-1]) is not Late)
        if record.passes >= self._passes_expected and self._budget.due(
            GRADIENTS, step, self._turns
        ):
            self._measure_gradients(record, self._scale)
        elif now and not record.scaled:
            # A NaN flows back to the first layer, so one small gradient there shows most of them.
            for place in self._witnesses.values():
                if (gradient := self.inventory.gradient(place)) is not None:
                    total = gradient.sum().item()
                    record.looked_finite = total - total == 0
                    if not record.looked_finite:
                        self._measure_gradients(record, None)
                        break
        if now and not record.scaled:
            self._examined = True
            self.anomalies.examine(record)

    def update_begins(
        self, record: StepRecord, optimizer: Optimizer, holder: Holder, skipped: bool
    ) -> None:
        """An optimizer has its gradients. Several may share a step."""
        first, step = record.optimizer is None, record.at.mode_step
        record.places = record.places | holder.places if record.places else holder.places
        if not first:
            return
        if self.probing:
            self.stop_probing()
        number = record.optimizer = self.inventory.number(holder)
        if number >= self._turns:
            self._turns = min(_MAX_TURNS, number + 1)
        self._passes_expected = record.passes
        record.learning_rate = self._learning_rate(optimizer.param_groups)
        found_inf = getattr(optimizer, "found_inf", None)
        record.skipped = self._reader.read(found_inf.any()) if found_inf is not None else skipped
        if backward_id() != -1:  # Updates within backward: the gradients are never all there.
            return
        sampled = self._budget.due(PARAMETERS, step, self._turns)
        if record.norms is None and (sampled or self._budget.due(GRADIENTS, step, self._turns)):
            self._measure_gradients(record, getattr(optimizer, "grad_scale", None))
            record.norms_are_clipped, self._examined = True, False
        if number not in self._witnesses and number < _MAX_TURNS:
            self._choose_witness(number, holder)
        if not self._examined:
            self.anomalies.examine(record)
        self.anomalies.look_for_spike(record, before_update=True)
        if sampled:
            self._updating, inventory = Stopwatch(self._clock.device), self.inventory
            room = int(memory.SAMPLES_PART * self._allowance)
            with self._updating:
                parameters = inventory.parameters()
                record.update = UpdateProbe(parameters, self._reader, inventory.layout, room)

    def update_ended(self, record: StepRecord) -> None:
        """The step's time ends here, unless another optimizer follows."""
        if record.times is None:
            record.times = self._clock.take()
        else:
            record.times.add(self._clock.take())
        record.kept.shrink(memory.EARLIER_BATCH_PART * self._allowance)
        where = self._clock.device
        on_device = math.nan if where is None else device.bytes_in_use(where)
        record.memory = self._flight.memory_bytes(), on_device

    def end(self) -> None:
        """The step is over. Write it, and earlier ones, as far as their readings have come."""
        record, self.record = self.record, None
        if record is not None:
            self._late.append(record)  # First, since Ctrl-C may land in what follows.
            if record.update:
                if record.layout is self.inventory.layout:
                    with self._updating:
                        record.update.after_update(self.inventory.parameters())
                self._spent(PARAMETERS, self._updating)
            self.anomalies.step_ended(record)
        self.write(wait=False)

    def add_evaluation(self, global_step: int, loss: Tensor) -> None:
        """Record an evaluation's loss, after the latest training step."""
        if (own := sharding.if_local(loss)) is not None:
            self._evaluations.append((global_step, self._flight.step, self._reader.read(own)))
        self.write(wait=len(self._evaluations) > _MAX_LATE_EVALUATIONS)

    def write(self, wait: bool) -> None:
        """Hand over what has arrived; with `wait`, everything."""
        late, evaluations = self._late, self._evaluations
        wait = wait or not (self._reader.ever_late or self._clock.device)
        while late and (wait or len(late) > _MAX_LATE_STEPS or late[0].is_ready()):
            record, seen = late.popleft(), self._flight.steps_seen
            try:
                self._write(record)
            except KeyboardInterrupt:
                if self._flight.steps_seen == seen:
                    late.appendleft(record)
                raise
        while evaluations and (wait or is_ready(evaluations[0][2])):
            global_step, step, loss = evaluations.popleft()
            self._flight.add_evaluation(global_step, step, value_of(loss))
        while self._timed and self._timed[0][1].is_ready():
            probe, stopwatch = self._timed.popleft()
            self._budget.spent(probe, stopwatch.seconds())

    def finish(self) -> None:
        """The job is over. Look at its last step, and write all that there is."""
        where = self._clock.device
        if where is None or device.catches_up(where, _CLOSING_SECONDS):
            self.anomalies.examine_unfinished(self.record)
        else:
            for record in self._late:
                record.forget_what_is_late()
            self._evaluations = deque(row for row in self._evaluations if is_ready(row[2]))
        self.write(wait=True)

    def remove(self) -> None:
        """Take any hooks off."""
        self.probing = False
        self._activations.abandon()
        if self._own:
            self._own.remove()

    def _guess_costs(self) -> None:
        sizes = self.inventory.layout.sizes
        for probe, seconds in _GUESSES.items():
            reads = probe == PARAMETERS and not self.inventory.accelerators()
            self._budget.expect(probe, seconds * len(sizes) + reads * _ELEMENT_SECONDS * sum(sizes))

    def _look_at_devices(self) -> None:
        """Often at first, while the job's peak of memory grows."""
        seen = self._flight.steps_seen
        self._look_again_at = seen + min(seen + 1, 64)
        self._accelerators = self.inventory.accelerators()
        known = [*self._accelerators, torch.device("cpu")][0]
        self._clock.device = known if known.type in device.drivers else None
        self._allowance = device.memory_allowance(self._clock.device)

    def _spent(self, probe: str, stopwatch: Stopwatch) -> None:
        if self._clock.device is None:
            self._budget.spent(probe, stopwatch.seconds())
        else:
            self._timed.append((probe, stopwatch))

    def _on_own_sum(self, place: int, reading: Any) -> None:
        if (record := self.record) and len(record.own_sums) < _MAX_LOSSES:
            record.own_place = place
            record.own_sums.append(reading)

    def _learning_rate(self, groups: list[dict[str, Any]]) -> Any:
        first = groups[0].get("lr")
        if type(first) is float and len(groups) == 1:
            return first
        if isinstance(first, Tensor):
            return self._reader.number(first)
        rates: list[Any] = [group.get("lr") for group in groups]
        return math.nan if None in rates else max(rates)

    def _measure_gradients(self, record: StepRecord, scale: Any) -> None:
        stopwatch = Stopwatch(self._clock.device)
        with stopwatch:
            parameters, parts = self.inventory.parameters(), self.inventory.layout.parts
            record.norms = GradientNorms.measure(parameters, scale, self._reader, parts)
        self._spent(GRADIENTS, stopwatch)

    def _choose_witness(self, number: int, holder: Holder) -> None:
        gradients = ((place, self.inventory.gradient(place)) for place in sorted(holder.places))
        dense = [
            (g.numel(), place)
            for place, g in gradients
            if g is not None and not g.is_sparse and is_measurable(g) and g.numel()
        ]
        if dense:  # The smaller of the first layer's two, unless both are large.
            first = min(dense[:2])
            self._witnesses[number] = (first if first[0] <= 1 << 14 else min(dense))[1]

    def _write(self, record: StepRecord) -> None:
        flight, at, time_us = self._flight, record.at, record.time_us
        loss, norm = record.loss(), record.gradient_norm() if record.norms else math.nan
        seconds = record.times.seconds() if record.times else [math.nan] * 8
        number = record.optimizer or 0
        rate, skipped, stale = record.learning_rate, record.skipped, record.stale.get(number, 0)
        if self._reader.ever_late:
            rate, skipped, stale = value_of(rate), value_of(skipped), value_of(stale)
        head = loss, bool(record.losses), rate, norm, sum(seconds)
        tail = number, skipped, stale, seconds.pop(), record.norms_are_clipped
        vitals = tuple.__new__(StepVitals, (*head, *seconds, *record.memory, *tail))
        if record.update and record.layout is self.inventory.layout:
            norms = record.norms.by_place() if record.norms else {}
            table = record.update.table(norms, record.places, self.inventory.held_by_any())
            flight.add_layers(record.layout, at, time_us, table)
        record.update = None
        if sample := record.activations:
            flight.add_layers(self._activations.layout(sample), at, time_us, sample.table())
        record.activations = None
        self.anomalies.step_read(record, loss, norm, skipped)
        flight.add_step(at, time_us, vitals, self.inventory.step_layout)
        record.times = None
