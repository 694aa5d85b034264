"""What the checks read: one worker's vitals and incidents, as they are at one moment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from smdebug_lite.core.vitals import ACTIVATIONS, PARAMETERS, STEPS, Incident
from smdebug_lite.rules.findings import Finding, Status, plain
from smdebug_lite.trials.vitals import Vitals

if TYPE_CHECKING:
    from smdebug_lite.rules.diagnosis.workers import Workers

# A table of layers is thinned to about this many rows.
_MAX_ROWS = 256


class Table:
    """Some rows of a table of vitals. Each column is read once, unless it is `given`."""

    def __init__(
        self,
        vitals: Vitals,
        rows: np.ndarray | None = None,
        given: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._vitals, self._given = vitals, given or {}
        self._rows = np.arange(len(vitals)) if rows is None else rows
        self._columns: dict[str, np.ndarray] = {}
        self.steps: np.ndarray = vitals.steps[self._rows].astype(np.int64)
        self.layers, self.kinds, self.sizes = vitals.layers, vitals.kinds, vitals.sizes

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self._columns:
            whole = self._given[column] if column in self._given else self._vitals[column]
            self._columns[column] = whole[self._rows].astype(np.float64)
        return self._columns[column]

    def latest(self, share: float) -> np.ndarray:
        """A mask of the rows in the last part of the run."""
        return self.steps >= self.steps[-1] - share * (self.steps[-1] - self.steps[0])

    def only(self, chosen: np.ndarray) -> Table:
        """The rows that a mask or a list of positions chooses."""
        return Table(self._vitals, self._rows[chosen], self._given)


class Chart:
    """Steps that the loss scaler skipped are left out, and so are those that are not finite."""

    def __init__(
        self,
        workers: Workers,
        worker: str,
        incidents: list[Incident],
        columns: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.workers, self.worker, self.incidents = workers, worker, incidents
        self.trial, self.ended = workers.trial, workers.ended
        self.attempt = next(reversed(workers.attempts.get(worker, [])), None)
        self._tables: dict[str, Vitals] = {}
        self._vitals = self.vitals(STEPS)
        self.all_steps = Table(self._vitals, given=columns)

    def vitals(self, table: str) -> Vitals:
        """A whole table, as far as it had been read."""
        if table not in self._tables:
            self._tables[table] = self.workers.vitals(table, self.worker)
        return self._tables[table]

    @cached_property
    def steps(self) -> Table:
        """The updates that were made with sound weights."""
        table = self.all_steps
        made = table["skipped"] != 1
        bad = (table["has_loss"] == 1) & ~np.isfinite(table["loss"])
        bad |= np.isinf(table["gradient_norm"])
        return table.only(made & ~bad)

    @cached_property
    def turns(self) -> list[Table]:
        """`steps`, apart for each optimizer."""
        numbers = self.steps["optimizer"]
        return [self.steps.only(numbers == number) for number in np.unique(numbers)]

    @cached_property
    def parameters(self) -> Table:
        """The sampled steps of the table of parameters."""
        return self._of_layers(PARAMETERS)

    @cached_property
    def activations(self) -> Table:
        """The sampled steps of the table of activations."""
        return self._of_layers(ACTIVATIONS)

    def incidents_of(self, kind: str) -> list[Incident]:
        """The incidents of one kind, oldest first. Those since a resume hide earlier ones."""
        found = [incident for incident in self.incidents if incident.kind == kind]
        resumed_us = self.attempt.start_us if self.attempt else 0
        return [incident for incident in found if incident.time_us >= resumed_us] or found

    def issue(
        self, rule: str, step: int, where: str | None, message: str, advice: str, /, **evidence: Any
    ) -> Finding:
        """A finding at a training step."""
        at = np.flatnonzero(self._vitals.steps == step)
        if len(at):
            evidence["global_step"] = self._vitals.global_steps[at[-1]]
        status, numbers = Status.ISSUES_FOUND, plain(evidence)
        return Finding(rule, status, message, advice, int(step), self.worker, where, numbers)

    def layers_at(self, name: str, rows: np.ndarray) -> Table:
        """Some rows of a table of layers, chosen before any column is made, which takes time."""
        vitals = self.vitals(name)
        wanted = vitals.global_steps[rows]
        blocks = [(o, [own[np.isin(own["global_step"], wanted)]]) for o, own in vitals._blocks]
        return Table(Vitals(name, blocks))

    def _of_layers(self, name: str) -> Table:
        rows = np.flatnonzero(np.isin(self.vitals(name).steps, self.steps.steps))
        # In runs of four, so that optimizers which take turns all stay in view.
        return self.layers_at(name, rows[in_runs(len(rows), _MAX_ROWS, 4)])


class Scope(Enum):
    """Whose chart a check is given."""

    MODEL = auto()  # One worker's for all that share a model, with their mean loss.
    WORKER = auto()  # Each one's.
    JOB = auto()  # The first one's, through which it looks at all.
    ACROSS = auto()  # The same, and it takes several workers.


@dataclass(frozen=True)
class Check:
    """One rule of the diagnosis.

    It is asked once there are `least_steps`; while the job runs, once there are `live_steps`, so
    that it does not take a slow start for a fault. `table` is what it needs besides the steps.
    """

    name: str
    summary: str
    find: Callable[[Chart], Finding | None]
    least_steps: int = 0
    live_steps: int = 0
    table: str = STEPS
    scope: Scope = Scope.MODEL

    def steps_needed(self, ended: bool) -> int:
        """How many training steps it takes to judge."""
        return self.least_steps if ended else max(self.least_steps, self.live_steps)


def in_runs(count: int, most: int, length: int) -> np.ndarray:
    """The positions up to `count`; or `most` of them, in evenly spread runs of `length`."""
    if count <= most:
        return np.arange(count)
    starts = np.linspace(0, count - length, most // length).astype(int)
    return (starts[:, None] + np.arange(length)).reshape(-1)


def longest_run(flags: np.ndarray) -> tuple[int, int]:
    """The start and the end of the longest stretch of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    if not len(edges):
        return 0, 0
    longest = 2 * int(np.argmax(edges[1::2] - edges[::2]))
    return int(edges[longest]), int(edges[longest + 1])


def first_window(flags: np.ndarray, width: int, at_least: int) -> int | None:
    """The first true value in the first window that holds `at_least` of them."""
    sums = np.cumsum(np.concatenate([[0], flags]))
    starts = np.flatnonzero(sums[width:] - sums[:-width] >= at_least)
    return int(starts[0] + np.argmax(flags[starts[0] :])) if len(starts) else None


def in_blocks(values: np.ndarray, width: int) -> np.ndarray:
    """A row for each whole block of values."""
    return values[: len(values) // width * width].reshape(-1, width)


def medians(values: np.ndarray) -> np.ndarray:
    """Each column's lower median, NaN aside. Unlike numpy's, it never warns."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    middle = np.maximum((~np.isnan(values)).sum(0) - 1, 0) // 2
    return np.take_along_axis(np.sort(values, 0), np.asarray(middle)[None], 0)[0]


def in_words(layer: str) -> str:
    """A layer's name for a sentence, in which a bare number would confuse."""
    return f"layer {layer}" if layer.isdigit() else layer


def layer_of(parameter: str) -> str:
    """The path of a parameter's layer, in PyTorch's or Keras's spelling."""
    return parameter[: max(parameter.rfind("."), parameter.rfind("/"), 0)] or parameter
