"""Train softmax regression on scikit-learn's digits in a monitored session of tf.compat.v1.

python examples/session_digits.py
"""

from __future__ import annotations

import argparse
import time

import tensorflow as tf
from sklearn.datasets import load_digits

import smdebug_lite.tensorflow as smd

v1 = tf.compat.v1


def train(hook: smd.SessionHook, epochs: int) -> None:
    digits = load_digits()
    images, labels = digits.data / 16, digits.target
    x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
    kernel = v1.Variable(tf.zeros((64, 10)), name="kernel")
    logits = tf.matmul(x, kernel) + v1.Variable(tf.zeros(10), name="bias")
    loss = v1.losses.sparse_softmax_cross_entropy(y, logits)
    hits = tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32)
    accuracy = tf.reduce_mean(hits, name="accuracy")
    hook.add_to_collection("metrics", accuracy)
    update = hook.wrap_optimizer(v1.train.MomentumOptimizer(0.2, 0.9)).minimize(loss)

    with v1.train.MonitoredSession(hooks=[hook]) as session:
        for _ in range(epochs):
            hook.set_mode(smd.modes.TRAIN)
            for start in range(0, 1500, 30):
                session.run(update, {x: images[start : start + 30], y: labels[start : start + 30]})
            hook.set_mode(smd.modes.EVAL)
            session.run(accuracy, {x: images[1500:], y: labels[1500:]})


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on digits in a monitored session.")
    parser.add_argument("--out", default=time.strftime("runs/session-%Y%m%d-%H%M%S"))
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    schedule = {smd.modes.TRAIN: smd.SaveConfigMode(25), smd.modes.EVAL: smd.SaveConfigMode(1)}
    collections = ["weights", "biases", "gradients", "optimizer_variables"]
    hook = smd.SessionHook(options.out, save_config=schedule, include_collections=collections)
    with hook, tf.Graph().as_default():
        train(hook, options.epochs)

    trial = smd.create_trial(hook.out_dir)
    for name in trial.tensor_names():
        print(f"{len(trial.tensor(name).steps()):>3} steps of {name}")
    last = trial.tensor("accuracy:0").history(smd.modes.EVAL)[-1]
    print(f"held-out accuracy {last.value.item():.3f}")


if __name__ == "__main__":
    main()
