# expect: healthy
"""A frozen layer, dropout, and validation after each epoch."""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Dense(64, "relu", trainable=False),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(10, name="head"),
    ]
)

model.compile(
    keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
)
model.fit(x, y, batch_size=32, epochs=6, verbose=0, validation_split=0.2)
