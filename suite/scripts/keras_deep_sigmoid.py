# expect: GradientsVanish where=layer0
"""Ten sigmoid layers, with no residuals or norms."""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

model = keras.Sequential(
    [
        keras.Input((64,)),
        *[layers.Dense(32, "sigmoid", name=f"layer{n}") for n in range(10)],
        layers.Dense(10, name="head"),
    ]
)

model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=32, epochs=3, verbose=0)
