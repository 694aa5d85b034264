# expect: Overfitting where=evaluation
"""A hundred examples, a third of them mislabelled."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
y[:33] = np.random.randint(10, size=33)
held_out, x, y = (x[1000:1256], y[1000:1256]), x[:128], y[:128]

model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10, name="head")]
)

model.compile(
    keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
)
model.fit(x, y, batch_size=32, epochs=40, verbose=0, validation_data=held_out, validation_freq=4)
