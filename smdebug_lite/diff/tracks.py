"""Scalars and vitals. They are small, so each series is compared whole, in one go."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.vitals import ACTIVATIONS, EVALUATION, PARAMETERS, STEPS
from smdebug_lite.diff import values
from smdebug_lite.diff.names import Pairing
from smdebug_lite.diff.order import Parsed, Stage, by_first_use
from smdebug_lite.diff.results import Place
from smdebug_lite.diff.sides import Rows, Side, in_step, mode_and_step
from smdebug_lite.diff.values import LEAST_SCALE, Gap, Tolerance
from smdebug_lite.trials.vitals import Vitals

# A global step of A's, a stage, and a rank within that.
Position = tuple[int, Stage, int]

# Within a stage, a tensor says more than a figure of it, so series come after all tensors.
_FIRST_RANK = 1 << 32
_EVALUATIONS_PER_STEP = 1 << 24


@dataclass
class Track:
    """One series on the steps that both runs have, in A's order. `place` lacks the step."""

    place: Place
    stage: Stage
    rank: int
    keys: np.ndarray
    steps: np.ndarray
    a: np.ndarray
    b: np.ndarray
    scale: np.ndarray
    tolerance: Tolerance

    def differing(self) -> np.ndarray:
        """The rows that are beyond the tolerance."""
        limits = self.tolerance.limits(self._precision, self.scale)
        if self._precision is None:
            return self.inexact()
        return np.flatnonzero(values.beyond(self.a, self.b, *limits))

    def inexact(self) -> np.ndarray:
        """The rows that are not equal."""
        return np.flatnonzero(values.unequal(self.a, self.b))

    def rows_before(self, position: Position | None) -> int:
        """How many of its rows come earlier; all, for None."""
        if position is None:
            return len(self.steps)
        earlier_in_step = (self.stage, self.rank) < position[1:]
        return int(self.steps.searchsorted(position[0], "right" if earlier_in_step else "left"))

    def position(self, row: int) -> Position:
        """When a row came."""
        return int(self.steps[row]), self.stage, self.rank

    def place_of(self, row: int) -> Place:
        """A row's place."""
        mode, step = mode_and_step(self.keys[row])
        return replace(self.place, mode=mode, step=step)

    def gap(self, row: int) -> Gap:
        """The gap in one of the rows that differ."""
        a, b, scale = self.a[row, ...], self.b[row, ...], float(self.scale[row])
        gap = values.compare(a, b, self.tolerance, scale, self._precision)
        assert gap
        return gap

    @property
    def _precision(self) -> str | None:
        # A Python float may well be a float32's `item()`, so none counts as finer than that.
        precision = values.precision_of(self.a, self.b)
        return "float32" if precision == "float64" else precision


@dataclass
class _Join:
    """The steps that two series share, and each one's row there. Of repeats, the last counts."""

    keys: np.ndarray
    steps: np.ndarray
    in_a: np.ndarray
    in_b: np.ndarray

    @classmethod
    def of(cls, keys_a: np.ndarray, steps_a: np.ndarray, keys_b: np.ndarray) -> _Join:
        keys, from_end_a, from_end_b = np.intersect1d(keys_a[::-1], keys_b[::-1], False, True)
        in_a, in_b = len(keys_a) - 1 - from_end_a, len(keys_b) - 1 - from_end_b
        order = np.argsort(steps_a[in_a], kind="stable")
        return cls(keys[order], steps_a[in_a[order]], in_a[order], in_b[order])


class Tracks:
    """Makes the tracks of two runs, one at a time."""

    def __init__(self, a: Side, b: Side, pairing: Pairing, tolerance: Tolerance) -> None:
        self._a, self._b, self._pairing, self._tolerance = a, b, pairing, tolerance
        self._rank = _FIRST_RANK
        self._worker: str | None = None

    def of(self, worker: str | None) -> Iterator[Track]:
        """Those of one worker, or of the whole runs, that have any rows."""
        self._worker = worker
        for track in (*self._vitals(), *self._scalars()):
            if len(track.steps):
                yield track

    def _track(
        self,
        stage: Stage,
        names: tuple[str, str],
        figure: str | None,
        join: _Join,
        both: tuple[np.ndarray, np.ndarray],
        scale: Any = 0.0,
        kept: Any = None,
        kind: str = "vital",
    ) -> Track:
        self._rank += 1
        place = Place(*names, "", 0, stage.label, kind, figure, self._worker)
        rows = slice(None) if kept is None or kept.all() else kept
        scale = np.broadcast_to(scale, join.keys.shape)
        keys, steps, a, b, scale = (x[rows] for x in (join.keys, join.steps, *both, scale))
        return Track(place, stage, self._rank, keys, steps, a, b, scale, self._tolerance)

    def _scalars(self) -> Iterator[Track]:
        for names in sorted(self._pairing.tensors.items()):
            if names[0] in self._a.run.scalars or names[1] in self._b.run.scalars:
                a, b = (side.series(n, self._worker) for side, n in self._sides(names))
                if a.values.dtype.kind in "biufc" and b.values.dtype.kind in "biufc":
                    yield self._of_rows(self._a.stage(names[0]), names, a, b)

    def _sides(self, names: tuple[str, str]) -> Iterator[tuple[Side, str]]:
        return zip((self._a, self._b), names, strict=True)

    def _of_rows(self, stage: Stage, names: tuple[str, str], a: Rows, b: Rows) -> Track:
        join = _Join.of(a.keys, a.steps, b.keys)
        both = a.values[join.in_a], b.values[join.in_b]
        scale = LEAST_SCALE * (stage is Stage.LOSS)
        kept = in_step(self._a, self._b, join.keys, join.steps, b.steps[join.in_b])
        return self._track(stage, names, None, join, both, scale, kept, "scalar")

    def _tables(self, table: str) -> tuple[Vitals, Vitals, _Join]:
        a, b = (side.vitals(table, self._worker) for side in (self._a, self._b))
        keys_a = self._a.key(ModeKeys.TRAIN.value, a.steps, a.global_steps)
        keys_b = self._b.key(ModeKeys.TRAIN.value, b.steps, b.global_steps)
        return a, b, _Join.of(keys_a, a.global_steps, keys_b)

    def _vitals(self) -> Iterator[Track]:
        a, b, join = self._tables(STEPS)
        if not len(join.keys):
            return

        def column(name: str) -> tuple[np.ndarray, np.ndarray]:
            return a[name][join.in_a], b[name][join.in_b]

        clipped = self._maybe_clipped(join.keys, *column("gradient_norm"))
        layers = self._a.vitals(ACTIVATIONS, self._worker).layers
        yield from self._activations()
        yield from self._parameters(layers, join.keys[clipped])
        for name, stage, scale, kept in (
            ("loss", Stage.LOSS, LEAST_SCALE, np.minimum(*column("has_loss")) > 0),
            ("gradient_norm", Stage.BACKWARD, LEAST_SCALE, ~clipped),
            ("learning_rate", Stage.OPTIMIZER, 0.0, True),
            ("skipped", Stage.OPTIMIZER, 0.0, True),
        ):
            if self._a.wants(name):
                both = column(name)
                kept = kept if name == "loss" else kept & _measured(both)
                track = self._track(stage, (name, name), None, join, both, scale, kept)
                # Whether a step was skipped is news only if one was.
                if name != "skipped" or len(track.inexact()):
                    yield track
        yield from self._evaluations()

    def _activations(self) -> Iterator[Track]:
        """The shares of dead and saturated units are left out: a rounding error can tip them."""
        a, b, join = self._tables(ACTIVATIONS)
        columns = {c: (a[c][join.in_a], b[c][join.in_b]) for c in ("mean", "std", "abs_max")}
        for names, i, j in self._layers(a, b):
            spread = np.minimum(columns["std"][0][:, i], columns["std"][1][:, j])
            scale = np.maximum(np.nan_to_num(spread, posinf=0), LEAST_SCALE)
            for figure, (of_a, of_b) in columns.items():
                both = of_a[:, i], of_b[:, j]
                yield self._track(Stage.FORWARD, names, figure, join, both, scale, _measured(both))

    def _parameters(self, layers: list[str], clipped: np.ndarray) -> Iterator[Track]:
        a, b, join = self._tables(PARAMETERS)
        paired = self._layers(a, b)
        owners = [Parsed("", names[0], "").layer for names, _, _ in paired]
        paired = [paired[number] for number in by_first_use(owners, layers)]
        unclipped = ~np.isin(join.keys, clipped)
        norms_a, norms_b = a["weight_norm"][join.in_a], b["weight_norm"][join.in_b]
        # An update is a difference of weights, and so has rounding errors of their size.
        for figure, stage, scale in (
            ("weight_norm", Stage.WEIGHTS, LEAST_SCALE),
            ("trainable", Stage.BACKWARD, 0.0),
            ("gradient_norm", Stage.BACKWARD, 10 * LEAST_SCALE),
            ("update_ratio", Stage.UPDATED_WEIGHTS, 0.01),
        ):
            of_a, of_b = a[figure][join.in_a], b[figure][join.in_b]
            has_gradients = ~(np.isnan(of_a).all(1) | np.isnan(of_b).all(1))
            for names, i, j in reversed(paired) if stage is Stage.BACKWARD else paired:
                both = of_a[:, i], of_b[:, j]
                kept = _measured(both)
                if figure == "gradient_norm":  # Here NaN is a parameter that got none.
                    present = _measured((norms_a[:, i], norms_b[:, j])) & has_gradients
                    kept = present & np.where(kept, unclipped, np.isnan(both).sum(0) == 1)
                if figure == "update_ratio":  # A ratio to weights that are all but zero is noise.
                    kept &= norms_a[:, i] > LEAST_SCALE
                    # It is estimated from a sample, which depends on how the parameter is cut.
                    kept &= a.shards.get(names[0]) == b.shards.get(names[1])
                track = self._track(stage, names, figure, join, both, scale, kept)
                if figure != "trainable" or len(track.inexact()):
                    yield track

    def _layers(self, a: Vitals, b: Vitals) -> list[tuple[tuple[str, str], int, int]]:
        """The paired names of two tables, with their places in each."""
        in_b, paired = {name: j for j, name in enumerate(b.layers)}, self._pairing.layers
        return [
            ((name, paired[name]), i, in_b[paired[name]])
            for i, name in enumerate(a.layers)
            if paired.get(name) in in_b
        ]

    def _maybe_clipped(self, keys: np.ndarray, norm_a: Any, norm_b: Any) -> np.ndarray:
        """The steps whose gradient norms may differ only in when they were measured.

        On a step where only its table of parameters is due, PyTorch's recorder measures gradients
        after clipping. That makes them smaller, all by one factor. It never happens on step 0.
        """
        a, b, join = self._tables(PARAMETERS)
        doubtful = np.zeros(len(keys), bool)
        for side, table, smaller in ((self._a, a, norm_a < norm_b), (self._b, b, norm_b < norm_a)):
            if any("torch" in attempt.versions for attempt in side.attempts):
                later = table.steps > 0
                own = side.key(ModeKeys.TRAIN.value, table.steps[later], table.global_steps[later])
                doubtful |= smaller & np.isin(keys, own)
        doubtful &= values.beyond(norm_a, norm_b, *self._tolerance.limits("float32", 0.0))
        if doubtful.any() and (paired := self._layers(a, b)):
            of_a = a["gradient_norm"][join.in_a][:, [i for _, i, _ in paired]].astype(float)
            of_b = b["gradient_norm"][join.in_b][:, [j for _, _, j in paired]].astype(float)
            with np.errstate(all="ignore"):
                of_a, of_b = (x / np.sqrt(np.nansum(x * x, 1, keepdims=True)) for x in (of_a, of_b))
                uneven = (np.abs(of_a - of_b) > values.RTOL["float32"]).any(1)
            doubtful &= ~np.isin(keys, join.keys[uneven])
        return doubtful & np.isfinite(norm_a) & np.isfinite(norm_b)

    def _evaluations(self) -> Iterator[Track]:
        """An evaluation's batches are paired by their order after the same training step."""
        tables = [side.vitals(EVALUATION, self._worker) for side in (self._a, self._b)]
        keys = []
        for table in tables:
            numbers = np.arange(len(table))
            begins = np.diff(table.steps, prepend=-2) != 0
            turns = numbers - np.maximum.accumulate(np.where(begins, numbers, 0))
            keys.append(table.steps * _EVALUATIONS_PER_STEP + turns)
        a, b = tables
        join, name = _Join.of(keys[0], a.global_steps, keys[1]), "evaluation loss"
        join.keys = self._a.key(ModeKeys.TRAIN.value, a.steps[join.in_a], join.steps)
        if self._a.wants(name):
            both = a["loss"][join.in_a], b["loss"][join.in_b]
            yield self._track(Stage.LOGS, (name, name), None, join, both, LEAST_SCALE)


def _measured(both: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """In the vitals, NaN is a value that was not measured."""
    return ~(np.isnan(both[0]) | np.isnan(both[1]))
