"""References for sparse derivatives, from stock's tapes and one gradient for each row."""

import numpy as np
import tensorflow as tf

from tests.support.compare import assert_close
from tests.support.modes import dense

SIZE = 24


def point(seed=0, size=SIZE):
    return tf.constant(np.random.default_rng(seed).normal(size=size))


def by_rows(f, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        rows = tf.unstack(tf.reshape(f(x), [-1]))
    return np.stack([np.ravel(dense(tape.gradient(y, x), x)) for y in rows])


def assert_matrix(found, expected, rtol=1e-11):
    assert isinstance(found, tf.SparseTensor)
    # `to_dense` also checks that the indices are in row-major order.
    assert_close(tf.sparse.to_dense(found), expected, rtol, noise=1e-14)


def diffusion(u, k):
    """The residual of a nonlinear rod, with a conductivity between each two points."""
    padded = tf.pad(u, [[1, 1]])
    flux = k * (padded[1:] - padded[:-1])
    return flux[1:] - flux[:-1] - 0.1 * u**3 + 1
