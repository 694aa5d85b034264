"""A stop request ends a job between two steps, with its run closed."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn

from smdebug_lite import SaveConfig
from smdebug_lite.capture import stopping
from smdebug_lite.pytorch import Hook
from smdebug_lite.rules import StopTraining
from smdebug_lite.storage.stop_request import request_stop
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.trials import create_trial
from tests.rules import plain_job
from tests.rules.jobs import one, record
from tests.scripts import ROOT

EVERY_STEP = {"save_config": SaveConfig(save_interval=1), "strict": True}


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.setattr(stopping, "POLL_SECONDS", 0.01)


def ask(hook):
    request_stop(LocalStore(hook.out_dir), "Enough.\x1b[2J")
    while not hook._session.stop.requested:
        time.sleep(0.01)


def test_pytorch_finishes_the_step_and_begins_no_other(run, warned):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hook = Hook(run, save_all=True, **EVERY_STEP)
    hook.register_module(model)
    updates = 0
    with pytest.raises(SystemExit) as stopped:
        for step in range(9):
            loss = model(torch.ones(2, 3)).sum()
            if step == 3:
                ask(hook)
            loss.backward()
            optimizer.step()
            updates += 1
    trial = create_trial(run)
    assert (stopped.value.code, updates, trial.loaded_all_steps) == (3, 4, True)
    assert trial.tensor("gradient/Linear_weight").steps() == [0, 1, 2, 3]
    assert warned == ["Stopping before step 4, on request. Enough.[2J"]
    assert model(torch.ones(2, 3)).shape == (2, 1) and not model._forward_pre_hooks


@pytest.mark.parametrize("loop", ["fit", "tape"])
def test_tensorflow_stops_too(run, loop):
    tf = pytest.importorskip("tensorflow")
    from smdebug_lite.tensorflow import KerasHook

    hook = KerasHook(run, include_collections=["weights"], **EVERY_STEP)
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
    optimizer, x = tf.keras.optimizers.SGD(), np.ones((18, 3), np.float32)
    asking = tf.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda n, logs: n == 3 and ask(hook)
    )
    with pytest.raises(SystemExit):
        if loop == "fit":
            model.compile(optimizer, "mse")
            model.fit(x, x[:, 0], batch_size=2, callbacks=[hook, asking], verbose=0)
        for step in range(9):
            with hook.wrap_tape(tf.GradientTape()) as tape:
                loss = tf.reduce_sum(model(x))
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )
            asking.on_train_batch_end(step, None)
    trial = create_trial(run)
    assert (int(optimizer.iterations), trial.steps(), trial.faults()) == (4, [0, 1, 2, 3], {})
    assert trial.loaded_all_steps


def test_an_earlier_request_or_finding_does_not_stop_a_resumed_job(run):
    record(run, [{"gradient/w": [np.nan]}])
    request_stop(LocalStore(str(run)), "Old.")
    with Hook(run, resume=True) as hook:
        (outcome,) = one(run, "ExplodingTensor", actions=StopTraining()).actions
        time.sleep(0.1)
        hook.mark_step()
        assert "resumed" in outcome["detail"] and hook.step == 1


def test_a_rule_stops_all_workers_of_another_process_at_one_step(run):
    def start(rank, pause):
        return subprocess.Popen(
            [sys.executable, plain_job.__file__, "9999", "nan=2", f"pause={pause}", f"out={run}"],
            env={**os.environ, "PYTHONPATH": str(ROOT), "RANK": str(rank), "WORLD_SIZE": "2"},
            stdout=subprocess.PIPE,
            text=True,
        )

    # The second writes nothing, and is behind.
    with start(0, 0.1) as first, start(1, 0.11) as second:
        try:
            finding = one(run, "ExplodingTensor", follow=True, actions=StopTraining())
            said = [process.communicate(timeout=60)[0] for process in (first, second)]
        finally:
            first.kill()
            second.kill()
    trial = create_trial(run)
    assert (finding.step, first.returncode, second.returncode) == (2, 3, 3)
    assert said == [f"last step {trial.steps()[-1]}\n"] * 2 and trial.loaded_all_steps
