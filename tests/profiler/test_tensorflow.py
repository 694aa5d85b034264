import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from smdebug_lite import modes
from smdebug_lite.profiler import TensorboardProfilerEvents, cProfileAnalysis, tracing
from smdebug_lite.profiler.profiler_config_parser import ProfilerConfigParser
from smdebug_lite.profiler.profiler_constants import TENSORBOARDTIMELINE_SUFFIX
from smdebug_lite.tensorflow import KerasHook, SessionHook
from tests.profiler.helpers import detailed_traces, events_in, step_numbers
from tests.scripts import run_script

v1 = tf.compat.v1
STEP = "Step:ModeKeys.TRAIN"
X, Y = np.linspace(0, 1, 24, dtype="float32").reshape(6, 4), np.ones((6, 1), "float32")


def small_model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def slow_batches(count):
    def batches():
        for _ in range(count):
            time.sleep(0.05)
            yield X, Y

    specs = tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return tf.data.Dataset.from_generator(batches, output_signature=specs).with_options(options)


def fit(run, *data, model=None, callbacks=(), **options):
    with KerasHook(run) as hook, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras on data of unknown length.
        (model or small_model()).fit(*data, callbacks=[hook, *callbacks], verbose=0, **options)


def matmuls(run):
    return [event for event in events_in(run) if event.event_name.endswith("MatMul")]


def assert_inside_their_steps(events, run):
    steps = events_in(run, STEP)
    for event in events:
        step = steps[int(event.event_args["step_num"])]
        assert step.start_time <= event.start_time and event.end_time <= step.end_time


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_tenth_of_a_second_of_an_mnist_shaped_job(configure, run, tmp_path, warned, run_eagerly):
    path = str(tmp_path / "profiles")
    configure(LocalPath=path, DetailedProfilingConfig='{"DurationInSeconds": 0.1}')
    parser = ProfilerConfigParser()
    assert parser.profiling_enabled
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.2),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        "adam", "sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=run_eagerly
    )
    images, labels = np.random.default_rng(0).random((256, 28, 28)), np.arange(256) % 10
    with KerasHook(run) as hook:
        model.fit(images, labels, callbacks=[hook], verbose=0)
        model.evaluate(images, labels, callbacks=[hook], verbose=0)
        model.predict(images, callbacks=[hook], verbose=0)
    [trace] = Path(parser.config.local_path + "/framework").rglob(f"*{TENSORBOARDTIMELINE_SUFFIX}")
    events = TensorboardProfilerEvents()
    events.read_events_from_file(str(trace))
    assert len(events.get_all_events()) >= 700
    assert any(event.event_name.endswith("MatMul") for event in events.get_all_events())
    assert not warned


def test_a_window_across_validation_is_one_file_and_changes_no_bit(configure, run, warned):
    options = {"batch_size": 2, "epochs": 2, "validation_data": (X, Y), "shuffle": False}
    bare = small_model()
    bare.fit(X, Y, verbose=0, **options)
    steps = {"StartStep": 2, "NumSteps": 2}
    configure(DetailedProfilingConfig=steps, PythonProfilingConfig={"StartStep": 1})
    model = small_model()
    fit(run, X, Y, model=model, **options)
    assert [w.tolist() for w in model.get_weights()] == [w.tolist() for w in bare.get_weights()]
    training = [event for event in matmuls(run) if event.event_args["mode"] == "TRAIN"]
    assert step_numbers(training) == [2, 3] and len(training) < len(matmuls(run))
    assert_inside_their_steps(training, run)
    assert len(detailed_traces(run)) == len(list(run.rglob("*steps_2-3/*.xplane.pb"))) == 1
    profiles = cProfileAnalysis(run).list_profile_stats()
    assert list(profiles.end_phase) == ["stepend", "stepstart"] and not warned


def test_a_step_that_keras_only_announced_does_not_use_up_the_range(configure, run):
    configure(DetailedProfilingConfig={"StartStep": 2})
    fit(run, slow_batches(2), epochs=2, validation_data=(X, Y))
    assert step_numbers(events_in(run, STEP)) == [0, 1, 2, 3] and len(events_in(run, STEP)) == 4
    assert step_numbers(e for e in matmuls(run) if e.event_args.get("mode") == "TRAIN") == [2]


def test_a_dataset_that_sleeps_shows_as_waiting(configure, run):
    configure(DataloaderProfilingConfig={"StartStep": 2, "NumSteps": 2})
    fit(run, slow_batches(5))
    waits = events_in(run, "DataIterator")
    assert step_numbers(waits) == [2, 3] and len(waits) == 2
    assert all(wait.duration >= 50_000 and wait.event_args["num_workers"] for wait in waits)
    assert_inside_their_steps(waits, run)
    assert not detailed_traces(run)


@pytest.mark.parametrize("theirs_from", [0, 2])
def test_the_scripts_own_profiler_has_the_right_of_way(
    configure, run, tmp_path, warned, theirs_from
):
    configure(DetailedProfilingConfig={"StartStep": 1, "NumSteps": 4})

    def switch(batch, logs):
        if batch == theirs_from:
            tf.profiler.experimental.start(str(tmp_path / "own"))

    fit(
        run,
        X,
        Y,
        batch_size=1,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=switch)],
    )
    tf.profiler.experimental.stop()
    assert b"MatMul" in next(tmp_path.glob("own/**/*.xplane.pb")).read_bytes()
    assert step_numbers(matmuls(run)) == list(range(1, theirs_from + 1))
    [warning] = warned
    assert "own TensorFlow profiler" in warning


def test_an_own_loop_with_no_end_is_cut(configure, run, warned, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_WINDOW_BYTES", 2**20)
    configure(DetailedProfilingConfig={"Duration": 1e6})
    square = tf.ones((2, 2))
    with KerasHook(run) as hook:
        for _ in range(2000):
            with hook.profiler():
                for _ in range(20):
                    tf.matmul(square, square)
            if warned:
                break
    assert f"cut before step {len(step_numbers(matmuls(run)))}," in warned[0]


@pytest.mark.long
def test_keras_on_torch_gets_torchs_profiler(configure, tmp_path, run):
    steps = {"StartStep": 1, "NumSteps": 2}
    configure(DetailedProfilingConfig=steps, DataloaderProfilingConfig=steps)
    source = """
        import keras, numpy as np
        from smdebug_lite.tensorflow import KerasHook
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 4)), np.ones((4, 1)), batch_size=1, callbacks=[KerasHook("run")])
    """
    run_script(tmp_path, source, env={"KERAS_BACKEND": "torch"})
    products = [event for event in events_in(run) if event.event_name == "aten::matmul"]
    assert step_numbers(products) == step_numbers(events_in(run, "DataLoaderIter")) == [1, 2]
    assert_inside_their_steps(products, run)


def test_a_sessions_operators_and_waits(configure, run, warned):
    configure(
        DetailedProfilingConfig={"StartStep": 1, "NumSteps": 2},
        DataloaderProfilingConfig={"StartStep": 2, "NumSteps": 2},
    )
    with tf.Graph().as_default(), SessionHook(run) as hook:
        x, y = v1.data.make_one_shot_iterator(slow_batches(5)).get_next()
        loss = v1.losses.mean_squared_error(y, x @ v1.get_variable("kernel", (4, 1)))
        update = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        hook.set_mode(modes.TRAIN)
        with v1.train.MonitoredSession(hooks=[hook]) as session:
            for _ in range(5):
                session.run(update)
    assert len(detailed_traces(run)) == 1 and step_numbers(matmuls(run)) == [1, 2]
    waits = events_in(run, "DataIterator")
    assert step_numbers(waits) == [2, 3] and all(wait.duration >= 50_000 for wait in waits)
    assert_inside_their_steps(matmuls(run) + waits, run)
    assert not warned
