"""What the checks read: one worker's vitals and incidents, as they are at one moment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from smdebug_lite.core.vitals import ACTIVATIONS, PARAMETERS, STEPS, Incident
from smdebug_lite.rules.findings import Finding, Status, plain
from smdebug_lite.trials import Trial
from smdebug_lite.trials.vitals import Vitals

# A table of layers is thinned to about this many rows.
_MAX_ROWS = 256


class Table:
    """Some rows of a table of vitals. Each column is read once."""

    def __init__(self, vitals: Vitals, rows: np.ndarray | None = None) -> None:
        self._vitals = vitals
        self._rows = np.arange(len(vitals)) if rows is None else rows
        self._columns: dict[str, np.ndarray] = {}
        self.steps: np.ndarray = vitals.steps[self._rows].astype(np.int64)
        self.layers, self.kinds, self.sizes = vitals.layers, vitals.kinds, vitals.sizes

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self._columns:
            self._columns[column] = self._vitals[column][self._rows].astype(np.float64)
        return self._columns[column]

    def only(self, chosen: np.ndarray) -> Table:
        """The rows that a mask or a list of positions chooses."""
        return Table(self._vitals, self._rows[chosen])


class Chart:
    """Steps that the loss scaler skipped are left out, and so is all that follows a lasting NaN."""

    def __init__(self, trial: Trial, worker: str | None, ended: bool) -> None:
        self.trial, self.worker, self.ended = trial, worker, ended
        self._vitals = trial.vitals(STEPS, worker)
        self.all_steps = Table(self._vitals)
        self.incidents = [i for i in trial.incidents() if worker in (None, i.worker)]

    @cached_property
    def steps(self) -> Table:
        """The updates that were made with sound weights."""
        table = self.all_steps
        made = table["skipped"] != 1
        bad = (table["has_loss"] == 1) & ~np.isfinite(table["loss"])
        bad |= np.isinf(table["gradient_norm"])
        sound = np.flatnonzero(made & ~bad & (table["has_loss"] == 1))
        if len(sound) and bad[sound[-1] :].any():
            made[sound[-1] + 1 :] = False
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
        """The incidents of one kind, oldest first."""
        return [incident for incident in self.incidents if incident.kind == kind]

    def issue(
        self, rule: str, step: int, where: str | None, message: str, advice: str, **evidence: Any
    ) -> Finding:
        """A finding at a training step."""
        at = np.flatnonzero(self._vitals.steps == step)
        if len(at):
            evidence["global_step"] = self._vitals.global_steps[at[-1]]
        status, numbers = Status.ISSUES_FOUND, plain(evidence)
        return Finding(rule, status, message, advice, int(step), self.worker, where, numbers)

    def _of_layers(self, name: str) -> Table:
        vitals = self.trial.vitals(name, self.worker)
        rows = np.flatnonzero(np.isin(vitals.steps, self.steps.steps))
        if len(rows) > _MAX_ROWS:
            # In runs of four, so that optimizers which take turns all stay in view.
            starts = np.linspace(0, len(rows) - 4, _MAX_ROWS // 4).astype(int)
            rows = rows[(starts[:, None] + np.arange(4)).reshape(-1)]
        return Table(vitals, rows)


@dataclass(frozen=True)
class Check:
    """One rule of the diagnosis. `lacks` gives what it would need, if a chart has too little."""

    name: str
    summary: str
    find: Callable[[Chart], Finding | None]
    lacks: Callable[[Chart], str | None] = lambda chart: None
