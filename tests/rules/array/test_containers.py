"""`tf.TensorArray`, ragged tensors and `approx_max_k`, as programs use them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.row import uniform

X = uniform(3, 2)


def array_of(x):
    return tf.TensorArray(x.dtype, 3, element_shape=x.shape[1:])


def test_an_element_that_is_gathered_twice_counts_twice():
    def f(x, indices):
        return array_of(x).unstack(x).gather(indices) ** 3

    x, indices, counts = tf.constant(X), tf.constant([2, 0, 2]), np.array([[1], [0], [2]])
    assert_close(modes.mix(f, "reverse graph")(x, indices), 3 * X**2 * counts, 1e-14)
    assert_close(modes.mix(f, "graph reverse reverse")(x, indices), 6 * X * counts, 1e-14)


def test_an_overwritten_element_gets_no_gradient():
    f = lambda x: array_of(x).scatter([1, 0, 1], x).stack()
    assert_close(modes.mix(f, "reverse graph")(tf.constant(X)), np.outer([0, 1, 1], [1, 1]), 0)


@pytest.mark.every_release
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_the_jacobian_of_a_scatter_is_not_transposed(shape):
    x = tf.constant(uniform(*shape))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = modes.graph(lambda x: array_of(x).scatter([1, 2, 0], x).stack())(x)
    expected = np.eye(np.prod(shape)).reshape(*shape, *shape)[[2, 0, 1]]
    assert_close(tape.jacobian(y, x), expected, 0)


@pytest.mark.parametrize("steps", ["forward", "graph forward", "forward graph", "reverse"])
def test_joining_and_padding_ragged_rows(steps):
    def f(x):
        rows = tf.RaggedTensor.from_row_splits(x, [0, 2, 2, 3], validate=False)
        return tf.reduce_sum(tf.concat([rows, rows * rows], 1).to_tensor())

    assert_close(np.sum(modes.mix(f, steps)(tf.constant(X))), np.sum(1 + 2 * X), 1e-14)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_approximate_top_k_along_any_axis(axis):
    x = np.float32(uniform(3, 4, 5))
    f = lambda x: tf.math.approx_min_k(x, 2, reduction_dimension=axis)[0] ** 2
    is_kept = x.argsort(axis).argsort(axis) < 2
    assert_close(modes.mix(f, "reverse xla")(tf.constant(x)), 2 * x * is_kept, 1e-6)
