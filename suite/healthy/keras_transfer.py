# expect: healthy
"""Transfer learning in two stages: fit a head on a frozen base, then recompile and fine-tune."""

import os

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

pixels, labels = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(
    pixels.astype("float32") / 16, labels, train_size=1500, random_state=SEED
)
loss = "sparse_categorical_crossentropy"

# The base is pretrained on the digits 0 to 5 only.
base = keras.Sequential([keras.Input((64,)), layers.Dense(64, "relu")], name="base")
source = keras.Sequential([base, layers.Dense(6, "softmax")])
source.compile(keras.optimizers.SGD(0.1), loss)
source.fit(x_train[y_train < 6], y_train[y_train < 6], epochs=4, verbose=0)

base.trainable = False
inputs = keras.Input((64,))
features = layers.Dropout(0.1)(base(inputs, training=False))
model = keras.Model(inputs, layers.Dense(10, "softmax")(features))


def accuracy():
    return np.mean(model(x_val).numpy().argmax(1) == y_val)


first = accuracy()
model.compile(keras.optimizers.Adam(1e-2), loss)
model.fit(x_train, y_train, batch_size=50, epochs=4, validation_split=0.1, verbose=2)

base.trainable = True
model.compile(keras.optimizers.Adam(1e-3), loss)
model.fit(
    x_train, y_train, batch_size=50, initial_epoch=4, epochs=8, validation_split=0.1, verbose=2
)
print(f"held-out accuracy {first:.3f} -> {accuracy():.3f}")
