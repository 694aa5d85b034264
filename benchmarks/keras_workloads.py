"""The Keras jobs that keras_fit.py times. They run in a process of their own.

TensorFlow gets one thread for its operations, so that a core is spare for the writer.
"""

from __future__ import annotations

import os
import shutil
import time
from functools import cache
from typing import Any

import numpy as np

from benchmarks.harness import Timing, serve, timed

NEVER = 10**9


@cache
def _job(width: int, count: int, frozen_rows: int = 0) -> tuple[Any, Any]:
    """Three dense layers, and a dataset of `count` batches."""
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])
    if frozen_rows:  # Many weights and a short step, in which a stall stands out from the noise.
        table = keras.layers.Embedding(frozen_rows, width, trainable=False)
        model = keras.Sequential([keras.Input((), dtype="int32"), table, model])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = tf.range(32) if frozen_rows else tf.random.normal((32, width)), tf.range(32) % 10
    return model, tf.data.Dataset.from_tensors(batch).repeat(count)


def _hook(folder: str, collections: list[str], board: bool = False, **schedule: Any) -> Any:
    import smdebug_lite.tensorflow as smd

    shutil.rmtree(folder, ignore_errors=True)
    config = smd.SaveConfig(**schedule)
    return smd.KerasHook(folder, board, save_config=config, include_collections=collections)


@cache
def _callbacks(kind: str, folder: str) -> list[Any]:
    """Kept from turn to turn, so that tracing is no part of a turn."""
    import keras

    folder = f"{folder}-{os.getpid()}-{kind}"
    if kind == "empty":
        return [keras.callbacks.Callback()]
    if kind == "tensorboard":
        return [keras.callbacks.TensorBoard(folder, write_graph=False)]
    if kind == "idle":
        return [_hook(folder, ["all"], start_step=NEVER)]
    if kind == "weights":  # At the second of every four steps.
        due = range(1, 10_000, 4)
        return [_hook(folder, ["weights", "biases"], save_steps=due, start_step=NEVER)]
    return [] if kind == "bare" else [_hook(folder, [kind], save_interval=1)]


def fit(kind: str, folder: str, width: int, count: int) -> Timing:
    """One epoch under a callback, and the wait for its writer."""
    (model, batches), callbacks = _job(width, count), _callbacks(kind, folder)

    def work() -> None:
        model.fit(batches, callbacks=callbacks, shuffle=False, verbose=0)
        for callback in callbacks:
            getattr(callback, "flush", lambda: None)()

    return timed(work)


def steps(kind: str, folder: str, width: int, count: int, frozen_rows: int = 0) -> list[float]:
    """The time of an epoch's steps after the first, which waits for the input pipeline to start."""
    import keras

    (model, batches), callbacks = _job(width, count + 1, frozen_rows), _callbacks(kind, folder)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit(batches, callbacks=[*callbacks, clock], shuffle=False, verbose=0)
    for callback in callbacks:
        getattr(callback, "flush", lambda: None)()
    return [ends[-1] - ends[0]]


@cache
def _copies(width: int, frozen_rows: int) -> tuple[Any, list[Any], list[Any]]:
    model = _job(width, 4, frozen_rows)[0]
    return model, model.get_weights(), model.get_weights()


def copy_weights(reused: bool, width: int, frozen_rows: int) -> Timing:
    """A plain copy: into buffers that exist, or as `get_weights` makes it."""
    model, targets, sources = _copies(width, frozen_rows)
    return timed((lambda: list(map(np.copyto, targets, sources))) if reused else model.get_weights)


def histograms(kind: str, folder: str, width: int, epochs: int) -> Timing:
    """Short epochs, each with a histogram of every weight; from making the callback to its end."""
    import keras

    model, batches = _job(width, 6)

    def work() -> None:
        callbacks = []
        if kind == "tensorboard":
            callbacks = [keras.callbacks.TensorBoard(folder, histogram_freq=1, write_graph=False)]
        elif kind == "ours":
            callbacks = [_hook(folder, ["weights", "biases"], board=True, save_interval=6)]
        model.fit(batches, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)
        if kind == "ours":
            callbacks[0].close()

    shutil.rmtree(folder, ignore_errors=True)
    return timed(work)


@cache
def _tape_step(hooked: bool, compiled: bool, folder: str) -> Any:
    import tensorflow as tf

    model = _job(128, 1)[0]
    hook = _hook(f"{folder}-{compiled}", ["all"], start_step=NEVER) if hooked else None

    def step(x: Any, y: Any) -> None:
        with hook.wrap_tape(tf.GradientTape()) if hook else tf.GradientTape() as tape:
            loss = model.loss(y, model(x))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return tf.function(step) if compiled else step


def tape(hooked: bool, compiled: bool, folder: str, count: int) -> Timing:
    """Steps of one's own that save nothing."""
    step, batch = _tape_step(hooked, compiled, folder), next(iter(_job(128, 1)[1]))
    return timed(lambda: [step(*batch) for _ in range(count)])


if __name__ == "__main__":
    serve([fit, steps, copy_weights, histograms, tape])
