"""All of a job's workers side by side. What they share is read once, however many there are."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from smdebug_lite.core.vitals import EVALUATION, PARAMETERS, STEPS, Incident
from smdebug_lite.rules.detector import some
from smdebug_lite.rules.diagnosis.chart import Chart
from smdebug_lite.storage.attempts import Attempt, read_attempts
from smdebug_lite.trials import Trial
from smdebug_lite.trials.trial import run_of
from smdebug_lite.trials.vitals import Vitals

# While a job runs, how long the other workers get to tell their side of an incident.
GRACE_SECONDS = 10
_STEP_BITS = 40


class Workers:
    """`charts` has one for each worker, by rank."""

    def __init__(self, trial: Trial, ended: bool) -> None:
        self.trial, self.ended = trial, ended
        incidents: dict[str, list[Incident]] = defaultdict(list)
        for incident in trial.incidents():
            incidents[incident.worker].append(incident)
        self._follower = run_of(trial).vitals
        self._follower.refresh()
        self._with_vitals = set(self._follower.workers())
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        for attempt in read_attempts(run_of(trial).store):
            self.attempts[attempt.worker].append(attempt)
        names = {*self._with_vitals, *incidents, *self.attempts} or {"worker_0"}
        self.charts = [Chart(self, name, incidents[name]) for name in sorted(names, key=_by_rank)]

    def vitals(self, table: str, worker: str) -> Vitals:
        """A worker's whole table, as far as it had been read."""
        known = worker in self._with_vitals
        return self._follower.table(table, worker) if known else Vitals(table, [])

    @cached_property
    def latest(self) -> list[Chart]:
        """The workers of the job's latest start, which may be fewer than before."""
        number = max((own[-1].number for own in self.attempts.values()), default=0)
        return [c for c in self.charts if c.attempt is None or c.attempt.number == number]

    @cached_property
    def speakers(self) -> list[Chart]:
        """The first worker of each model, or stage of a pipeline, with the loss of all workers."""
        if len(self.charts) == 1:
            return self.charts
        firsts: dict[tuple[str, ...], Chart] = {}
        for chart in self.charts:
            if len(chart.all_steps):
                firsts.setdefault(tuple(chart.vitals(PARAMETERS).layers), chart)
        return [self._with_mean_loss(chart) for chart in firsts.values()] or self.charts[:1]

    @cached_property
    def evaluations(self) -> tuple[np.ndarray, np.ndarray]:
        """The training step and the loss of every worker's evaluation batches."""
        tables = [chart.vitals(EVALUATION) for chart in self.charts]
        losses = np.concatenate([table["loss"] for table in tables]).astype(float)
        return np.concatenate([table.steps for table in tables]), losses

    def keys(self, vitals: Vitals) -> np.ndarray:
        """For each row, a number that is the same on every worker, and does not recur on a resume.

        Global steps will not do: they run ahead on a worker that evaluates alone.
        """
        return np.searchsorted(self._first_steps, vitals.global_steps, "right") << _STEP_BITS | (
            vitals.steps
        )

    def common_rows(
        self, charts: list[Chart], table: str, choose: Callable[[int], np.ndarray]
    ) -> list[np.ndarray]:
        """Each worker's rows at steps that all have. `choose` picks among so many of those."""
        found = [np.unique(self.keys(chart.vitals(table)), return_index=True) for chart in charts]
        keys, counts = np.unique(np.concatenate([own for own, _ in found]), return_counts=True)
        common = keys[counts == len(charts)]
        common = common[choose(len(common))]
        return [rows[np.searchsorted(own, common)] for own, rows in found]

    def is_settled(self, incident: Incident, seconds: float = GRACE_SECONDS) -> bool:
        """Whether all that the other workers have to say of an incident is here."""
        return self.ended or time.time() - incident.time_us / 1e6 >= seconds

    @cached_property
    def _first_steps(self) -> np.ndarray:
        return np.unique([a.first_step for own in self.attempts.values() for a in own])

    @cached_property
    def _mean_loss(self) -> tuple[np.ndarray, np.ndarray]:
        """The loss of the whole batch, which is what the update follows, by key."""
        own_keys = {chart.worker: self.keys(chart.vitals(STEPS)) for chart in self.charts}
        keys = np.concatenate(list(own_keys.values()))
        has = np.concatenate([chart.all_steps["has_loss"] == 1 for chart in self.charts])
        if not self.ended:  # Some have yet to write the latest steps.
            last = (own[-1] for chart in self.latest if len(own := own_keys[chart.worker]))
            has &= keys <= min(last, default=0)
        losses = np.concatenate([chart.all_steps["loss"] for chart in self.charts])[has]
        keys, group = np.unique(keys[has], return_inverse=True)
        return keys, np.bincount(group, losses) / np.bincount(group)

    def _with_mean_loss(self, chart: Chart) -> Chart:
        (keys, means), own = self._mean_loss, self.keys(chart.vitals(STEPS))
        has, loss = np.isin(own, keys), np.full(len(own), np.nan)
        loss[has] = means[np.searchsorted(keys, own[has])]
        incidents = (incident for other in self.charts for incident in other.incidents)
        in_order = sorted(incidents, key=lambda incident: (incident.step, is_passed_on(incident)))
        return Chart(self, chart.worker, in_order, {"loss": loss, "has_loss": has})


def is_passed_on(incident: Incident) -> bool:
    """Whether it only reached this worker from another."""
    return incident.phase == "communication"


def named(charts: Iterable[Chart]) -> str:
    """As in "worker_0, worker_2 and 5 more"."""
    names = [chart.worker for chart in charts]
    return " and ".join(names) if len(names) == 2 else some(names)


def _by_rank(worker: str) -> list[object]:
    return [
        (len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", worker)
    ]
