"""Set-ups for the pages about Keras and TensorFlow. `watched_fit` is a part of watch's."""

import shutil

import keras
import numpy as np
import tensorflow as tf

import smdebug_lite
from smdebug_lite.trials import create_trial

X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
Y = X[:, :1] * 2


def small_model(*first):
    model = keras.Sequential([keras.Input((4,)), *first, keras.layers.Dense(1, name="out")])
    model.compile("sgd", "mse")
    return model


def tensorflow(page):
    printed = page.python("KerasHook(", model=small_model(), x=X, y=Y)
    assert "gradients/out/kernelGrad" in printed
    smd = page["smd"]

    with smd.KerasHook("runs/tape", save_all=True) as hook:
        names = {"model": small_model(), "criterion": keras.losses.MeanSquaredError()}
        page.python("wrap_tape", hook=hook, tf=tf, optimizer=keras.optimizers.SGD(), **names)
        expected = page["model"](X).numpy()
        page["step"](X, Y)
    trial = create_trial("runs/tape")
    np.testing.assert_allclose(trial.tensor("predictions").value(0), expected, atol=1e-5)
    np.testing.assert_allclose(trial.tensor("largest").value(0), expected.max(), atol=1e-5)

    shutil.rmtree("runs/a")
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder("float32", (None, 4))
        logits = tf.matmul(x, tf.Variable(tf.ones((4, 1))), name="logits")
        page.python("SessionHook(", loss=tf.reduce_mean(logits**2), feed_dict={x: X})
    trial = create_trial("runs/a")
    np.testing.assert_allclose(trial.tensor("logits:0").value(0)[:, 0], X.sum(1), atol=1e-5)
    assert trial.tensor_names(collection="gradients")


def watched_fit(page):
    class Log(keras.layers.Layer):
        def call(self, x):
            return keras.ops.log(x)

    model = small_model(Log(name="log"))
    page.python("model.fit(", smdebug_lite=smdebug_lite, model=model, x=X, y=Y)
    hook = smdebug_lite.tensorflow.get_hook()
    hook.close()
    page.python("incidents()", trial=create_trial(hook.out_dir))
    assert page["incident"].message.startswith("In the forward pass, `Log` in log (Log) made NaN")
    assert page["x"].shape == (32, 4) and np.isin(page["x"], X).all()
