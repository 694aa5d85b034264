"""The Keras job that signals are sent to."""

import time

import keras
import numpy as np

import smdebug_lite
import smdebug_lite.tensorflow as smd
import smdebug_lite.tensorflow.watching.watched_fit
from smdebug_lite.auto import live_output
from tests.faults.truth import digest, say

live_output.PATIENCE_SECONDS = 180


class Telling(keras.callbacks.Callback):
    def __init__(self, hook, stuck_after):
        super().__init__()
        self._hook, self._stuck_after = hook, stuck_after

    def on_train_batch_end(self, batch, logs=None):
        kernel = digest(self.model.layers[0].kernel.numpy())
        say(tensors=[batch, {"dense/weights/dense/kernel:0": kernel}])
        if self._hook:
            self._hook.save_scalar("step", batch)
        say(done=batch)
        if batch + 1 == self._stuck_after:
            say(stuck=True)
            time.sleep(600)

    def on_test_batch_end(self, batch, logs=None):
        """Keras then calls us on the training thread, as it does with any callback like this."""

    on_train_batch_begin = on_test_batch_end


def train(how, stuck_after=None):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="dense")])
    model.compile("sgd", "mse")
    options = {"save_config": smd.SaveConfig(save_interval=1), "include_collections": ["weights"]}
    hook = None
    if how == "watch":
        hook = smdebug_lite.watch(model, "disk/run", **options)
    elif how == "hook":
        hook = smd.KerasHook("disk/run", **options)
    data = np.random.default_rng(0).random((100_000, 6), np.float32)
    callbacks = [hook] * (how == "hook") + [Telling(hook, stuck_after)]
    model.fit(data[:, :4], data[:, 4:], batch_size=1, verbose=0, callbacks=callbacks)
