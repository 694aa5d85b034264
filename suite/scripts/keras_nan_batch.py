# expect: NonFiniteOrigin where=input_batch step=40
"""One example holds a missing value."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
x[40 * 32 + 3, 5] = np.nan

model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(32, "relu", name="hidden"), layers.Dense(10, name="head")]
)

model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=32, epochs=1, verbose=0, shuffle=False)
