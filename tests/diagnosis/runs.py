"""Runs whose vitals are given, for what a real job cannot be made to do on demand."""

import time

import numpy as np

from smdebug_lite.core.vitals import STEP_LAYOUT, Incident, StepVitals
from smdebug_lite.detectors.diagnosis.rules import Examination
from smdebug_lite.rules import Status
from smdebug_lite.storage import layout
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.vitals import VitalsWriter, row_type, write_incident
from smdebug_lite.trials import create_trial
from smdebug_lite.trials.trial import run_of
from tests.trials.runs import Worker

PHASES = ("data", "forward", "backward", "optimizer", "inference", "other", "communication")


def falling(count, noise=0.1, seed=0):
    """The losses of a job that learns."""
    level = 0.2 + 2 * np.exp(-np.arange(count) / 40)
    return level * np.random.default_rng(seed).lognormal(0, noise, count)


class Run:
    """One worker's part of a job, written in the real formats."""

    def __init__(self, path, rank=0, of=1):
        self.path, self.worker, self.count = path, Worker(path, rank, of), 0
        self.store = LocalStore(str(path))
        self._writer = VitalsWriter(self.store, 0, self.worker.name)
        self.note(start_us=1)

    def train(self, loss, **columns):
        usual = {"has_loss": 1, "learning_rate": 0.01, "inference_seconds": 0}
        given = {f"{phase}_seconds": 2e-4 for phase in PHASES} | usual | columns
        given["step_seconds"] = sum(given[f"{phase}_seconds"] for phase in PHASES)
        values = np.stack(np.broadcast_arrays(*StepVitals(loss, **given)), 1)
        self.table(STEP_LAYOUT, self.count + np.arange(len(loss)), values)
        self.count += len(loss)
        return self

    def table(self, shape, steps, values):
        rows = np.zeros(len(steps), row_type(shape))
        rows["global_step"], rows["step"], rows["values"] = steps, steps, values
        self._writer.write({shape: rows})
        return self

    def incident(self, kind, step, phase=None, batch_saved=False, where=None, age=60, **evidence):
        incident = Incident(kind, step, "It happened.", phase, where, evidence)
        incident.worker, incident.batch_saved = self.worker.name, batch_saved
        incident.time_us = int((time.time() - age) * 1e6)
        write_incident(self.store, 0, step, incident)
        return self

    def note(self, **fields):
        """Change the attempt's file."""
        attempt = self.worker.attempt
        vars(attempt).update(fields)
        self.store.put(layout.attempt_file(0, attempt.worker), attempt.encode())
        return self

    def diagnosis(self, ended=True):
        return diagnose(self.path, ended)

    def issues(self, ended=True):
        return [(f.rule, f.step) for f in self.diagnosis(ended) if f.status is Status.ISSUES_FOUND]


def diagnose(path, ended):
    """The diagnosis as it would be at this moment of the job, or after it."""
    return Examination(run_of(create_trial(path)), ended).verdict()
