"""Derivatives of igamma and igammac: accuracy, end points and the domain."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

from tests.support import gamma, modes

POINTS = gamma.checked_points()
INF = math.inf


def double(*columns):
    return [tf.constant(column, tf.float64) for column in np.broadcast_arrays(*columns)]


@pytest.mark.parametrize(
    ("orders", "dtype", "tolerance"),
    [
        *((orders, "float32", 1e-6) for orders in [(1, 0), (0, 1)]),
        *((orders, "float64", 1e-11) for orders in [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]),
        *((orders, "float64", 1e-9) for orders in [(3, 0), (1, 2)]),
    ],
)
def test_against_mpmath(orders, dtype, tolerance):
    exact = functools.partial(gamma.lower_derivative, orders)
    gamma.assert_accurate(gamma.partial(tf.math.igamma, orders), exact, POINTS, dtype, tolerance)


@pytest.mark.parametrize("orders", [(1, 0), (0, 1), (1, 1)])
def test_igammac_is_the_negative(orders):
    args = double(*POINTS[:64].T)
    lower, upper = (gamma.partial(f, orders)(*args) for f in (tf.math.igamma, tf.math.igammac))
    np.testing.assert_array_equal(upper, -lower)


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        ((1, 0), [0, 0, 0, 0, 0, 0]),
        ((2, 0), [0, 0, 0, 0, 0, 0]),
        ((0, 1), [INF, 1, 0, 0, 0, 0]),
        ((0, 2), [-INF, -1, INF, 1, 0, 0]),
        ((0, 3), [INF, 1, -INF, -2, 1, 0]),
        ((1, 1), [-INF, -INF, 0, 0, 0, 0]),
        ((1, 2), [INF, INF, -INF, -INF, 0, 0]),
    ],
)
def test_limits_at_zero_and_infinity(orders, expected):
    f, shapes = gamma.partial(tf.math.igamma, orders), [0.5, 1, 1.5, 2, 3, 40]
    np.testing.assert_array_equal(f(*double(shapes, 0)), expected)
    for x in (1e300, INF):
        np.testing.assert_array_equal(f(*double(shapes, x)), 0)


def test_whole_shapes_keep_their_limits_near_zero():
    third = gamma.partial(tf.math.igamma, (0, 3))(*double([1, 2, 3], 1e-200))
    np.testing.assert_allclose(third, [1, -2, 1], rtol=1e-12)


@pytest.mark.parametrize("orders", [(1, 0), (0, 1), (2, 0), (1, 1)])
def test_outside_the_domain_is_nan(orders):
    args = double([0, -1, np.nan, 2, 2, -1, INF], [1, 1, 1, -1, np.nan, 0, INF])
    assert np.isnan(gamma.partial(tf.math.igamma, orders)(*args)).all()


def test_a_time_of_zero_gives_the_rate_no_gradient():
    f = lambda rate, a: tf.math.igamma(a, rate * 0)
    assert modes.reverse(f)(*double(2, 0.5)) == 0


def test_an_element_does_not_depend_on_its_batch():
    slope = gamma.partial(tf.math.igamma, (1, 0))
    a, x = POINTS[:8].T
    alone = [slope(*double(*point)) for point in POINTS[:8]]
    among_others = slope(*double([np.nan, *a, 1e300], [1, *x, INF]))
    np.testing.assert_array_equal(among_others[1:-1], alone)
