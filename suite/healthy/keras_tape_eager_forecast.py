# expect: healthy
"""Multi-step time-series forecasting over sliding windows, with an eager GradientTape loop."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

HISTORY, HORIZON = 36, 6
hours = np.arange(2400)
series = 20 + 5 * np.sin(2 * np.pi * hours / 24) + 2 * np.sin(2 * np.pi * hours / 168)
series += np.random.normal(0, 0.6, len(hours))
mean, spread = series[:2000].mean(), series[:2000].std()


def windows(values):
    scaled = ((values - mean) / spread).astype("float32")
    rows = np.lib.stride_tricks.sliding_window_view(scaled, HISTORY + HORIZON)
    return rows[:, :HISTORY], rows[:, HISTORY:]


(x_train, y_train), (x_test, y_test) = windows(series[:2000]), windows(series[2000:])
model = keras.Sequential([keras.Input((HISTORY,)), layers.Dense(32, "relu"), layers.Dense(HORIZON)])
optimizer, huber = keras.optimizers.Adam(5e-3), keras.losses.Huber()


def test_mae():
    return spread * np.abs(model(x_test).numpy() - y_test).mean()


first = test_mae()
for step in range(120):
    rows = np.random.randint(len(x_train), size=64)
    with tf.GradientTape() as tape:
        loss = huber(y_train[rows], model(x_train[rows], training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    if step % 30 == 0:
        print(f"step {step}: loss {float(loss):.4f}")
print(f"forecast MAE {first:.3f} -> {test_mae():.3f}")
