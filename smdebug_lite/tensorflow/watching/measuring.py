"""Turning each call of a step function into rows of vitals, within the budget."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from smdebug_lite.capture.flight.budget import ACTIVATIONS, GRADIENTS, PARAMETERS
from smdebug_lite.capture.flight.flight import Flight
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import NAN, StepVitals
from smdebug_lite.tensorflow import values
from smdebug_lite.tensorflow.executions import Piece
from smdebug_lite.tensorflow.watching.anomalies import Anomalies
from smdebug_lite.tensorflow.watching.clock import DATA, INFERENCE, OTHER, RECORDER, STEP, Clock
from smdebug_lite.tensorflow.watching.probes import Probes, Sample
from smdebug_lite.tensorflow.watching.readings import Kept, Reading
from smdebug_lite.tensorflow.watching.stepping import WatchedStep

# Taking one step out of a call that runs several is slow, so at most every so many are split.
_CALLS_PER_SPLIT = 4
# What each parameter's part of our branch adds to tracing the step, where no clock can tell it.
_BRANCH_SECONDS = 0.006


class Measuring:
    """The watcher calls `will_fetch`, `fetched`, `before` and `after` around each call."""

    def __init__(
        self, flight: Flight, open_step: Callable[[], OpenStep | None], faults: Faults
    ) -> None:
        self.clock = Clock(flight)
        self.samples: tuple[str, ...] = ()  # The probes that are due on the coming step.
        self.ran_alone = False  # The call ran a step by itself.
        self._flight, self._budget, self._faults = flight, flight.budget, faults
        self._anomalies = Anomalies(flight, open_step, faults)
        self._batch: Any = None
        self._kept: Kept | None = None
        self._sample: Sample | None = None
        self._calls = self._earlier_step = 0
        self._called_at = 0.0

    def will_fetch(self, watched: WatchedStep, step: int, data: Any) -> bool:
        """Whether to wait for the batch outside the step, so that the wait can be timed."""
        self._batch, self._flight.batch_shapes = None, self._shapes
        self._earlier_step = self._flight.step
        if watched.trains:
            self._flight.step = step
        fetches = watched.takes_batches and not (
            watched.functions.several or isinstance(data, list)
        )
        if fetches:
            self.clock.switch(DATA if watched.trains else INFERENCE)
        return fetches

    def no_batch_came(self) -> None:
        """The data has ended."""
        self._flight.step = self._earlier_step

    def fetched(self, watched: WatchedStep, data: Any) -> None:
        """The step is about to run on this."""
        if isinstance(data, list) and not watched.functions.several:
            self._batch = data[0]
        # On PyTorch, Keras has fetched the batch since the previous step.
        was = DATA if watched.on_torch and watched.trains else None
        self.clock.switch(STEP if watched.trains else INFERENCE, was)

    def before(self, watched: WatchedStep, step: int, idle: bool) -> bool:
        """True if the step is to go through `watched.outside.run`. `idle`: it saves no tensors."""
        self.samples, self._sample, self._kept, self.ran_alone = (), None, None, False
        if not watched.trains:
            return watched.outside is not None and watched.outside.before(idle)
        self.clock.switch(RECORDER)
        due = self._budget.due
        try:
            if watched.probes is None:
                watched.probes = Probes(watched, self._faults)
                self._guess_costs(watched.probes)
            turn: int | None = step
            if watched.functions.several:
                turn = None if self._calls % _CALLS_PER_SPLIT else self._calls
                self._calls += 1
            sees_layers = watched.probes.sees_layers()
            if turn is not None and due(PARAMETERS, turn):
                # From outside, gradients come from the same side run as the activations.
                both = sees_layers and due(ACTIVATIONS, turn)
                self.samples = (PARAMETERS, ACTIVATIONS) if both else (PARAMETERS,)
            elif turn is not None and watched.inside and sees_layers and due(ACTIVATIONS, turn):
                self.samples = (ACTIVATIONS,)
            if watched.inside:
                measure = PARAMETERS in self.samples or due(GRADIENTS, self._turn(watched, step))
                watched.inside.steer(measure, self._anomalies.limits(step))
                return False
            if self._batch is not None and self._anomalies.limits(step)[0]:
                self._kept = watched.probes.keep()
            return watched.outside is not None and watched.outside.before(idle)
        finally:
            self.clock.switch(STEP)
            self._called_at = time.time()

    @contextlib.contextmanager
    def sampling(self, watched: WatchedStep, piece: Piece | None) -> Iterator[None]:
        """Around a step for which probes are due; with no `piece`, around a call of several."""
        due, self.samples = self.samples, ()
        self.clock.switch(RECORDER)
        with self._contained():
            batch = (
                piece(lambda data: next(iter(data))) if piece and watched.takes_batches else None
            )
            self._sample = watched.probes.before_step(due, batch)
        self.clock.switch(STEP)
        yield
        self.clock.switch(RECORDER)
        if sample := self._sample:
            with self._contained():
                watched.probes.after_step(sample, alone=piece is not None)
            for probe, seconds in sample.seconds.items():
                self._budget.spent(probe, seconds)
            if ACTIVATIONS in sample.seconds:
                self._budget.expect(ACTIVATIONS, 0)  # It is traced now.
        self.clock.switch(STEP)

    def after(self, watched: WatchedStep, at: StepId, time_us: int, count: int) -> None:
        """The call has run `count` steps, of which `at` is the first."""
        self.clock.switch(RECORDER)
        try:
            if watched.inside:
                readings = watched.inside.take(self._called_at)
            else:
                readings = [watched.outside.take()] if watched.outside else []
            if watched.trains and readings:
                self._add_steps(watched, readings, at, time_us, count)
            for number, reading in enumerate(() if watched.trains else readings):
                if reading.loss is not None:
                    self._flight.add_evaluation(at.step + number, self._flight.step, reading.loss)
        finally:
            self._kept = self._sample = None
            self.clock.switch(OTHER)

    def let_go(self) -> None:
        """A call of `fit` or `evaluate` is over. Hold nothing of its model."""
        self._flight.batch_shapes = self._shapes().copy
        self._batch = self._kept = self._sample = None
        self._anomalies.let_go()
        self.clock.rest()

    def _guess_costs(self, probes: Probes) -> None:
        if probes.watched.inside:
            self._budget.charge(_BRANCH_SECONDS * len(probes.parameters))
        self._budget.expect(ACTIVATIONS, probes.tracing_seconds())
        self._budget.expect(PARAMETERS, probes.reading_seconds())

    def _turn(self, watched: WatchedStep, step: int) -> int:
        return self._calls - 1 if watched.functions.several else step

    def _add_steps(
        self, watched: WatchedStep, readings: list[Reading], at: StepId, time_us: int, count: int
    ) -> None:
        flight, first = self._flight, readings[0]
        if self._batch is not None:
            first.batch, first.kept = self._batch, first.kept or self._kept
        if sample := self._sample:
            for layout, table in watched.probes.tables(sample, first):
                flight.add_layers(layout, at, time_us, table)
        for reading in readings:
            if reading.norm_seconds:
                self._budget.spent(GRADIENTS, reading.norm_seconds)
                self.clock.move(reading.norm_seconds, STEP, RECORDER)
        data, compute, inference, other, recorder = (s / count for s in self.clock.take())
        total = data + compute + inference + other + recorder
        if not watched.on_torch and self._batch is None:
            # The graph fetched its batches. Its stamps also hold our own work in a split call.
            waited = sum(reading.wait_seconds for reading in readings) / count
            data = NAN if self.ran_alone or waited != waited else min(waited, compute)
        times = (total, data, NAN, NAN, NAN, inference, other, recorder)
        memory = flight.memory_bytes(), watched.probes.device_memory_bytes()
        for number, reading in enumerate(readings, count - len(readings)):
            step = StepId(at.step + number, at.mode, at.mode_step + number) if number else at
            reading.step = flight.step = step.mode_step
            loss = math.nan if reading.loss is None else reading.loss
            head = loss, reading.loss is not None, reading.learning_rate, reading.gradient_norm()
            vitals = StepVitals(*head, *times, *memory, 0, reading.skipped, 0)
            flight.add_step(step, time_us, vitals, shares_time=reading is not first)
            self._anomalies.examine(reading, watched.probes)

    def _shapes(self) -> list[list[int]]:
        shapes = (getattr(leaf, "shape", None) for leaf in values.leaves(self._batch))
        return [list(shape) for shape in shapes if shape is not None]

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._faults.report("samples not taken", "Cannot sample the layers", error)
