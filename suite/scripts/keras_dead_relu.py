# expect: DeadUnits where=second
"""A layer starts with a large negative bias."""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Dense(32, "relu", name="first"),
        layers.Dense(32, "relu", bias_initializer=keras.initializers.Constant(-9), name="second"),
        layers.Dense(10, name="head"),
    ]
)

model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=32, epochs=3, verbose=0)
