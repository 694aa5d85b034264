"""Jobs that are asked to stop, that stall, and that crash."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import smdebug_lite.tensorflow as smd
from smdebug_lite.capture import stopping
from smdebug_lite.storage.stop_request import request_stop
from smdebug_lite.storage.store import LocalStore
from tests.tensorflow import toys
from tests.tensorflow.test_watch_vitals import watch

v1 = tf.compat.v1


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def ask_to_stop(monkeypatch):
    def ask(hook):
        request_stop(LocalStore(hook.out_dir), "Enough.")
        wait_until(lambda: hook._session.stop.requested)

    monkeypatch.setattr(stopping, "POLL_SECONDS", 0.01)
    return ask


def test_a_monitored_session_stops_before_its_next_run(tmp_path, ask_to_stop):
    hook, done = toys.make_hook(tmp_path, ["weights"], kind=smd.SessionHook), []
    with tf.Graph().as_default():
        update = v1.Variable(0.0, name="w").assign_add(1.0)
        with pytest.raises(SystemExit) as stop, v1.train.MonitoredSession(hooks=[hook]) as session:
            for step in range(9):
                done.append(session.run(update))
                if step == 2:
                    ask_to_stop(hook)
    trial = smd.create_trial(hook.out_dir)
    assert (stop.value.code, done, trial.loaded_all_steps) == (3, [1, 2, 3], True)
    assert trial.tensor("w:0").values() == {0: 0, 1: 1, 2: 2}


def test_a_compiled_tape_step_is_finished_and_the_job_then_exits(tmp_path, ask_to_stop):
    hook, weight = toys.make_hook(tmp_path, ["gradients"]), tf.Variable(0.0)

    @tf.function
    def step():
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = weight * 1
        weight.assign_add(tape.gradient(loss, weight))

    call = type(step).__call__
    with pytest.raises(SystemExit) as stop:
        for number in range(9):
            step()
            if number == 2:
                ask_to_stop(hook)
    trial = smd.create_trial(hook.out_dir)
    assert (stop.value.code, float(weight), trial.steps()) == (3, 4, [0, 1, 2])
    assert trial.loaded_all_steps and type(step).__call__ is call


def test_on_vitals_hears_of_steps_that_are_not_sampled(tmp_path):
    model, heard = toys.compiled(toys.sequential), []
    watcher = watch(model, tmp_path, on_vitals=heard.append)
    toys.fit(model, None, toys.data(100), batch_size=1)
    assert [vitals["step"] for vitals in heard] == list(range(100))
    assert len(toys.read(watcher).vitals("parameters")) < 100


def troubled_fit(model, place, trouble):
    """`trouble` is called at step 4: as its batch is fetched, inside it, or after it."""

    def at_4(number):
        if number == 4:
            trouble()
        return np.float32(0)

    def batches(number):
        offset = tf.numpy_function(at_4, [number], tf.float32) if place == "data" else 0.0
        return tf.fill((4, 5), tf.cast(number, tf.float32) + tf.reshape(offset, ())), tf.zeros(4)

    def inside(x):
        return x + tf.reshape(tf.numpy_function(at_4, [x[0, 0]], tf.float32), ())

    if place == "unknown":
        model.layers[0].activation = inside
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    ending = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: place == "other" and at_4(batch)
    )
    toys.fit(model, None, tf.data.Dataset.range(6).map(batches).with_options(options), [ending])


def passing_on(k):
    return k.Sequential([k.Input((5,)), k.layers.Activation("linear"), k.layers.Dense(3)])


@pytest.mark.parametrize("place", ["data", "unknown", "other"])
def test_a_stall_is_written_while_it_lasts(tmp_path, place):
    def stalls():
        found = smd.create_trial(watcher.out_dir).incidents()
        return [incident for incident in found if incident.kind == "stall"]

    def stuck_here():
        incidents = watcher._session.flight.incidents
        incidents.stall_seconds = 0.2  # Only now, so that a busy machine causes no other.
        incidents.slowdown.usual = 0
        wait_until(stalls)
        incidents.stall_seconds = 600

    model = toys.compiled(passing_on)
    with watch(model, tmp_path, stall_seconds=600) as watcher:
        troubled_fit(model, place, stuck_here)
    (stall,) = stalls()
    assert (stall.step, stall.phase) == (4, place)
    assert "stuck_here" in (tmp_path / "run" / stall.evidence["file"]).read_text()
    assert len(smd.create_trial(watcher.out_dir).vitals()) == 6


@pytest.mark.parametrize("place", ["data", "unknown", "other"])
def test_a_crash_is_placed_and_the_steps_before_it_are_kept(tmp_path, place):
    def fail():
        raise KeyError("private")

    model, methods = toys.compiled(passing_on), keras.Model.fit
    watcher = watch(model, tmp_path)
    with pytest.raises((KeyError, tf.errors.UnknownError)) as raised, watcher:
        troubled_fit(model, place, fail)
    trial = smd.create_trial(watcher.out_dir)
    (crash,) = (found for found in trial.incidents() if found.kind == "crash")
    assert (crash.step, crash.phase, crash.evidence["error"]) == (4, place, raised.typename)
    assert "private" not in repr(crash) and crash.where.endswith(
        "in fail" if place == "other" else "in fit"
    )
    assert list(trial.vitals().steps) == list(range(4 + (place == "other")))
    assert keras.Model.fit is methods
