# expect: healthy
"""Actor-critic with a shared trunk and a Huber value loss, balancing an unstable point."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

ENVS, HORIZON, GAMMA = 8, 12, 0.9
inputs = keras.Input((2,))
trunk = layers.Dense(32, activation="relu")(inputs)
model = keras.Model(inputs, [layers.Dense(2)(trunk), layers.Dense(1)(trunk)])
optimizer, huber = keras.optimizers.Adam(1e-2), keras.losses.Huber()


@tf.function
def choose(states):
    return tf.random.categorical(model(states)[0], 1)[:, 0]


@tf.function
def learn(states, actions, returns):
    with tf.GradientTape() as tape:
        logits, values = model(states, training=True)
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(actions, logits)
        advantage = tf.stop_gradient(returns - values)[:, 0]
        loss = tf.reduce_mean(surprise * advantage) + 0.5 * huber(returns, values)
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))


scores = []
for _ in range(140):
    tilt, states, actions, rewards = np.random.uniform(-0.5, 0.5, ENVS), [], [], []
    for t in range(HORIZON):
        states.append(np.stack([tilt, np.full(ENVS, t / HORIZON)], 1).astype("float32"))
        actions.append(choose(states[-1]).numpy())
        tilt = np.clip(1.1 * tilt + 0.3 * (actions[-1] - 0.5), -1.2, 1.2)
        rewards.append(np.abs(tilt) < 0.3)
    returns = np.array(rewards, dtype="float32")
    scores.append(returns.sum(0).mean())
    for t in reversed(range(HORIZON - 1)):
        returns[t] += GAMMA * returns[t + 1]
    learn(np.concatenate(states), np.concatenate(actions), returns.reshape(-1, 1))
print(f"episode reward {np.mean(scores[:5]):.2f} -> {np.mean(scores[-5:]):.2f}")
