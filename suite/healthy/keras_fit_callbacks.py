# expect: healthy
"""Classifier trained by fit with validation, early stopping, a plateau schedule and checkpoints."""

import os
import tempfile

import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

pixels, labels = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(
    pixels.astype("float32") / 16, labels, train_size=1500, random_state=SEED
)
model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Dense(64, activation="relu"),
        layers.Dropout(0.25),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(4e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
_, first = model.evaluate(x_val, y_val, batch_size=64, verbose=0)
with tempfile.TemporaryDirectory() as folder:
    checkpoint = os.path.join(folder, "best.weights.h5")
    callbacks = [
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
        keras.callbacks.ModelCheckpoint(checkpoint, save_best_only=True, save_weights_only=True),
    ]
    model.fit(
        x_train,
        y_train,
        batch_size=64,
        epochs=12,
        validation_data=(x_val, y_val),
        callbacks=callbacks,
        verbose=2,
    )
_, last = model.evaluate(x_val, y_val, batch_size=64, verbose=0)
print(f"validation accuracy {first:.3f} -> {last:.3f}")
