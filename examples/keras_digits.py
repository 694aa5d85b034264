"""Train a Keras CNN on scikit-learn's digits with a plain `fit`, then look inside the run.

python examples/keras_digits.py
"""

from __future__ import annotations

import argparse
import time

import keras
from sklearn.datasets import load_digits

import smdebug_lite.tensorflow as smd


def train(hook: smd.KerasHook, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images, labels = digits.images[..., None].astype("float32") / 16, digits.target
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(16, 3, activation="relu", name="conv"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(64, activation="relu", name="hidden"),
            keras.layers.Dense(10, activation="softmax", name="out"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        images[:1500],
        labels[:1500],
        batch_size=30,
        epochs=epochs,
        validation_data=(images[1500:], labels[1500:]),
        callbacks=[hook],
        verbose=0,
    )


def show(out_dir: str) -> None:
    trial = smd.create_trial(out_dir)
    print(f"{'layer':<8}{'gradient norm':>20}{'units that never fire':>25}")
    first, *_, last = trial.tensor("gradients/conv/kernelGrad").steps()
    for layer in ("conv", "hidden", "out"):
        gradient = trial.tensor(f"gradients/{layer}/kernelGrad")
        norms = " -> ".join(f"{gradient.reduction_value(n, 'l2'):.3f}" for n in (first, last))
        outputs = trial.tensor(f"{layer}/outputs").value(last)
        silent = (outputs.reshape(-1, outputs.shape[-1]).max(0) == 0).mean()
        print(f"{layer:<8}{norms:>20}{silent:>25.0%}")
    print(f"held-out accuracy {trial.tensor('val_accuracy').history()[-1].value.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a Keras CNN on digits under the hook.")
    parser.add_argument("--out", default=time.strftime("runs/keras-%Y%m%d-%H%M%S"))
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    with smd.KerasHook(
        options.out,
        export_tensorboard=True,
        save_config=smd.SaveConfig(save_interval=25),
        include_collections=["weights", "biases", "gradients", "layers"],
    ) as hook:
        train(hook, options.epochs)
    show(hook.out_dir)


if __name__ == "__main__":
    main()
