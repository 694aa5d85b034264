# expect: healthy
"""Variational autoencoder with a custom train_step that tracks both terms of the ELBO."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

images = np.random.permutation(load_digits().data / 16 > 0.5).astype("float32")
train, test = images[:1500], images[1500:]


def mlp(n_in, n_out):
    return keras.Sequential([keras.Input((n_in,)), layers.Dense(64, "relu"), layers.Dense(n_out)])


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(64, 12), mlp(6, 64)
        self.trackers = [keras.metrics.Mean(name=n) for n in ("loss", "reconstruction", "kl")]

    def terms(self, x):
        mean, log_var = tf.split(self.encoder(x), 2, axis=1)
        z = mean + tf.exp(log_var / 2) * tf.random.normal(tf.shape(mean))
        pixels = tf.nn.sigmoid_cross_entropy_with_logits(x, self.decoder(z))
        reconstruction = tf.reduce_mean(tf.reduce_sum(pixels, 1))
        kl = tf.reduce_mean(tf.reduce_sum(mean**2 + tf.exp(log_var) - log_var - 1, 1)) / 2
        return reconstruction + kl, reconstruction, kl

    def train_step(self, x):
        with tf.GradientTape() as tape:
            terms = self.terms(x)
        grads = tape.gradient(terms[0], self.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
        for tracker, term in zip(self.trackers, terms, strict=True):
            tracker.update_state(term)
        return {tracker.name: tracker.result() for tracker in self.trackers}


vae = VAE()
vae.compile(optimizer=keras.optimizers.Adam(3e-3))
first = float(vae.terms(test)[0])
vae.fit(train, epochs=20, batch_size=50, verbose=2)
print(f"held-out negative ELBO {first:.2f} -> {float(vae.terms(test)[0]):.2f}")
