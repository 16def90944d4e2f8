"""Batched matrix products, `tf.where` and ranges."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.row import complex_uniform

ops = tf.raw_ops


@pytest.mark.parametrize(("adj_x", "adj_y"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    "batches", [((), ()), ((2, 1), (3,)), ((), (2,)), ((2, 2), ()), ((1,), (1, 1)), ((0,), (1,))]
)
def test_every_adjoint_with_broadcast_batches(batches, adj_x, adj_y):
    x = tf.constant(complex_uniform(*batches[0], *((3, 2) if adj_x else (2, 3))))
    y = tf.constant(complex_uniform(*batches[1], *((4, 3) if adj_y else (3, 4))))
    weights = complex_uniform(*np.broadcast_shapes(*batches), 2, 4)

    def by_sums(x, y):
        x, y = tf.linalg.adjoint(x) if adj_x else x, tf.linalg.adjoint(y) if adj_y else y
        return tf.reduce_sum(x[..., None] * y[..., None, :, :], -2) * weights

    product = lambda x, y: ops.BatchMatMulV2(x=x, y=y, adj_x=adj_x, adj_y=adj_y) * weights
    for index in (0, 1):
        actual, expected = (modes.reverse(f, index)(x, y) for f in (product, by_sums))
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, 1e-13)


def test_a_product_of_mixed_dtypes():
    f = lambda y: tf.matmul(tf.fill([2, 1, 2], np.int8(3)), y, output_type=tf.bfloat16)
    np.testing.assert_array_equal(np.float32(modes.reverse(f)(tf.ones([2, 1], tf.bfloat16))), 6)
    f = lambda x: tf.matmul(x, x, output_type=tf.float32)
    gradient = modes.mix(f, "reverse xla")(tf.ones([1, 2, 2], tf.bfloat16))
    assert gradient.dtype == tf.bfloat16
    np.testing.assert_array_equal(np.float32(gradient), 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda y: tf.matmul(tf.ones([20_000, 1, 20], tf.float16), y),
        lambda y: tf.where(tf.ones([20_000, 1, 1], tf.bool), y, 0),
    ],
)
def test_many_float16_batches_are_summed_in_float32(f):
    np.testing.assert_array_equal(modes.reverse(f)(tf.ones([20, 20], tf.float16)), 20_000)


@pytest.mark.parametrize(
    ("start", "limit", "delta", "expected"),
    [(0.25, 2.75, 1, [3, 0, 3]), (3, 1, -0.5, [4, 0, 6]), (1, 1, 1, [0, 0, 0])],
)
def test_range(start, limit, delta, expected):
    args = [tf.constant(x, tf.float32) for x in (start, limit, delta)]
    assert [modes.reverse(tf.range, index)(*args) for index in range(3)] == expected


@pytest.mark.parametrize(("count", "expected"), [(1, [1, 0]), (2, [1, 1]), (5, [2.5, 2.5])])
def test_linspace(count, expected):
    f = lambda start, stop: ops.LinSpace(start=start, stop=stop, num=count)
    args = tf.constant(1.0), tf.constant(3.0)
    assert [modes.reverse(f, index)(*args) for index in range(2)] == expected
