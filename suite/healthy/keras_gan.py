# expect: healthy
"""GAN as a Model subclass with a custom train_step and two optimizers."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

images = (load_digits().data / 8 - 1).astype("float32")
bce = keras.losses.BinaryCrossentropy(from_logits=True)


def mlp(n_in, n_out, activation=None):
    hidden = layers.Dense(64, activation="leaky_relu")
    return keras.Sequential([keras.Input((n_in,)), hidden, layers.Dense(n_out, activation)])


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = mlp(16, 64, "tanh"), mlp(64, 1)
        self.d_loss = keras.metrics.Mean(name="d_loss")
        self.g_loss = keras.metrics.Mean(name="g_loss")

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def train_step(self, real):
        shape = (tf.shape(real)[0], 16)
        fake = self.generator(tf.random.normal(shape))
        with tf.GradientTape() as tape:
            on_real, on_fake = self.discriminator(real), self.discriminator(fake)
            d_loss = bce(0.9 * tf.ones_like(on_real), on_real) + bce(
                tf.zeros_like(on_fake), on_fake
            )
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            verdict = self.discriminator(self.generator(tf.random.normal(shape)))
            g_loss = bce(tf.ones_like(verdict), verdict)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def moment_gap():
    fake = gan.generator(tf.random.normal((1000, 16))).numpy()
    return sum(np.linalg.norm(f(fake, 0) - f(images, 0)) for f in (np.mean, np.std))


gan = GAN()
gan.compile(keras.optimizers.Adam(2e-3, beta_1=0.5), keras.optimizers.Adam(1e-3, beta_1=0.5))
first = moment_gap()
dataset = tf.data.Dataset.from_tensor_slices(images).shuffle(2000).batch(48, drop_remainder=True)
gan.fit(dataset, epochs=18, shuffle=False, verbose=0)
print(f"gap in pixel means and spreads {first:.3f} -> {moment_gap():.3f}")
