# expect: healthy
"""CNN trained by a GradientTape loop under tf.function, with clipping and cosine decay."""

import os

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

SEED = int(os.environ.get("SEED", 0))
keras.utils.set_random_seed(SEED)

pixels, labels = load_digits(return_X_y=True)
x_train, x_val, y_train, y_val = train_test_split(
    pixels.astype("float32") / 16, labels, train_size=1500, random_state=SEED
)
train_ds = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(1500).batch(50)
model = keras.Sequential(
    [
        keras.Input((64,)),
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(12, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(10, kernel_regularizer=keras.regularizers.L2(1e-3)),
    ]
)
rate = keras.optimizers.schedules.CosineDecay(0.05, decay_steps=300)
optimizer = keras.optimizers.SGD(rate, momentum=0.9)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
train_loss = keras.metrics.Mean()


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x, training=True)) + tf.add_n(model.losses)
    grads, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 2.0)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    train_loss.update_state(loss)


@tf.function
def test_step(x, y):
    logits = model(x, training=False)
    return loss_fn(y, logits), tf.reduce_mean(keras.metrics.sparse_categorical_accuracy(y, logits))


_, first = test_step(x_val, y_val)
for epoch in range(10):
    train_loss.reset_state()
    for x, y in train_ds:
        train_step(x, y)
    val_loss, accuracy = test_step(x_val, y_val)
    print(f"epoch {epoch + 1}: loss {train_loss.result():.3f}, val loss {val_loss:.3f}")
print(f"validation accuracy {first:.3f} -> {accuracy:.3f}")
