# expect: healthy
"""Bag-of-embeddings sentiment classifier fed from a stream by train_on_batch."""

import os

import keras
import numpy as np
from keras import layers

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

VOCAB, LENGTH = 120, 16
polarity = np.random.normal(size=VOCAB)
polarity -= polarity.mean()


def reviews(n):
    words = np.random.randint(VOCAB, size=(n, LENGTH))
    return words, (polarity[words].sum(1) + np.random.normal(size=n) > 0).astype("float32")


inputs = keras.Input((LENGTH,), dtype="int32")
hidden = layers.GlobalAveragePooling1D()(layers.Embedding(VOCAB, 12)(inputs))
hidden = layers.Dense(16, activation="relu")(hidden)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
model.compile(keras.optimizers.RMSprop(5e-3), "binary_crossentropy", metrics=["accuracy"])
held_out = reviews(600)


def validate():
    model.reset_metrics()
    scores = model.test_on_batch(*held_out, return_dict=True)
    model.reset_metrics()
    return scores["accuracy"]


scores = [validate()]
for step in range(1, 401):
    loss, _ = model.train_on_batch(*reviews(48))
    if step % 100 == 0:
        scores.append(validate())
        print(f"batch {step}: loss {loss:.3f}, held-out accuracy {scores[-1]:.3f}")
print(f"held-out accuracy {scores[0]:.3f} -> {scores[-1]:.3f}")
