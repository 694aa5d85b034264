"""A framework that we have never seen, with its loss and timing alone."""

import time
from time import perf_counter

import numpy as np
import pytest

from smdebug_lite import modes
from smdebug_lite.capture.flight.model_access import Step
from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.capture.session import Adapter, Watching
from smdebug_lite.profiler.thinning import BACKWARD, CALL, FORWARD, GAP, INFERENCE
from smdebug_lite.rules import check
from smdebug_lite.trials import create_trial
from tests.capture.toy_hook import Collections


class NumPySteps(Adapter):
    def __init__(self, session):
        self.session, self.flight = session, session.flight

    def mark(self, phase):
        self.flight.clock.resume(phase)

    def begin(self):
        self.mark(CALL)
        self.session.mode, self.step = modes.TRAIN, Step()
        self.session.begin_step()
        self.step.at, self.step.began = self.session.counter.at, self.session.counter.began
        if self.step.at.step >= self.flight.next_due:
            self.flight.look(self.step.at)
        self.mark(FORWARD)

    def end(self, loss):
        self.mark(GAP)
        step = self.step
        step.loss, step.has_loss, step.marks = loss, True, self.flight.clock.take()
        self.flight.anomalies.examine(step)
        self.flight.end_step(step)


class NumPyHook(BaseHook):
    _manager_class = Collections

    def _attach(self, watching):
        return watching(self._session)


@pytest.fixture
def hook(tmp_path):
    with NumPyHook(tmp_path, strict=True, _watching=Watching(NumPySteps)) as hook:
        yield hook


def test_it_gets_vitals_and_a_diagnosis(hook):
    steps, losses = hook._session.adapter, [*np.geomspace(2, 0.1, 40).tolist(), np.nan]
    for loss in losses:
        steps.begin()
        steps.mark(BACKWARD)
        time.sleep(0.002)
        steps.end(loss)
    hook.close()
    vitals = create_trial(hook.out_dir).vitals()
    np.testing.assert_allclose(vitals["loss"], losses, 1e-6)
    assert (vitals["backward_seconds"] >= 0.002).all()
    assert [(found.rule, found.step) for found in check(hook.out_dir)] == [("NonFiniteOrigin", 40)]


def test_a_step_of_very_many_events_keeps_its_times_in_bounded_memory(hook):
    steps, inside = hook._session.adapter, 0.0
    start = perf_counter()
    steps.begin()
    for _ in range(10_000):
        steps.mark(INFERENCE)
        began = perf_counter()
        sum(range(200))
        inside += perf_counter() - began
        steps.mark(BACKWARD)
        assert len(steps.flight.clock.marks) < 7_000
    steps.end(1.0)
    whole = perf_counter() - start
    hook.close()
    vitals = create_trial(hook.out_dir).vitals()
    assert inside <= vitals["inference_seconds"][0] < vitals["step_seconds"][0] <= whole
