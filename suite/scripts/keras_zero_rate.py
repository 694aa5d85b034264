# expect: ZeroLearningRate step=57
"""A schedule rounds the learning rate down to zero."""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(32, "relu"), layers.Dense(10, name="head")]
)

schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * (1 // (1 + epoch)))

model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=32, epochs=3, verbose=0, callbacks=[schedule])
