"""Small models and data, and what a GradientTape says of them."""

import math

import numpy as np


def wave(shape, phase):
    return (0.5 * np.sin(np.arange(math.prod(shape)) + phase)).reshape(shape).astype(np.float32)


def batch(k, shape):
    return wave(shape, 100 + k), (np.arange(shape[0]) + k) % 3
