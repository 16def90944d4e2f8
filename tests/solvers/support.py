"""What the tests of the solvers share."""

import pytest
import tensorflow as tf

from tests.support import modes

ways = pytest.mark.parametrize("way", ["forwards", "backwards"])


def double(x):
    return tf.constant(x, tf.float64)


def on(condition):
    return tf.cast(condition, tf.float64)


def value_and_gradient(f, way="forwards"):
    """In a graph. "backwards" hands f a vector with more entries than forward mode would take."""

    def run(x):
        given = x if way == "forwards" else tf.concat([x, tf.ones([70], x.dtype)], 0)
        with tf.GradientTape() as tape:
            tape.watch(given)
            y = f(given)
        gradient = modes.dense(tape.gradient(y, given), given)
        return y, gradient if way == "forwards" else gradient[:-70]

    return modes.graph(run)
