"""Derivatives of igamma and igammac: accuracy, end points and the domain."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tests.support import gamma, modes
from tests.support.compare import assert_close
from tests.support.gamma import A, X
from tests.support.partials import by, partial

POINTS = gamma.checked_points()
INF = math.inf


def double(*columns):
    return [tf.constant(column, tf.float64) for column in np.broadcast_arrays(*columns)]


@pytest.mark.parametrize(
    ("wrt", "dtype", "tolerance"),
    [
        *((wrt, "float32", 1e-6) for wrt in [[A], [X]]),
        *((wrt, "float64", 1e-11) for wrt in [[A], [X], [A, A], [A, X], [X, X]]),
        *((wrt, "float64", 1e-9) for wrt in [[A, A, A], [A, X, X]]),
    ],
)
def test_against_mpmath(wrt, dtype, tolerance):
    points = gamma.held_by(dtype, POINTS)
    expected = np.array([gamma.lower_derivative(wrt, *point) for point in points])
    assert_close(partial(tf.math.igamma, wrt, points, dtype), expected, tolerance, scale=0)


@pytest.mark.parametrize("wrt", [[A], [X], [A, X]])
def test_igammac_is_the_negative(wrt):
    args = double(*POINTS[:64].T)
    lower, upper = (by(f, wrt)(*args) for f in (tf.math.igamma, tf.math.igammac))
    np.testing.assert_array_equal(upper, -lower)


@pytest.mark.parametrize(
    ("wrt", "expected"),
    [
        ([A], [0, 0, 0, 0, 0, 0]),
        ([A, A], [0, 0, 0, 0, 0, 0]),
        ([X], [INF, 1, 0, 0, 0, 0]),
        ([X, X], [-INF, -1, INF, 1, 0, 0]),
        ([X, X, X], [INF, 1, -INF, -2, 1, 0]),
        ([A, X], [-INF, -INF, 0, 0, 0, 0]),
        ([A, X, X], [INF, INF, -INF, -INF, 0, 0]),
    ],
)
def test_limits_at_zero_and_infinity(wrt, expected):
    f, shapes = by(tf.math.igamma, wrt), [0.5, 1, 1.5, 2, 3, 40]
    np.testing.assert_array_equal(f(*double(shapes, 0)), expected)
    for x in (1e300, INF):
        np.testing.assert_array_equal(f(*double(shapes, x)), 0)


def test_whole_shapes_keep_their_limits_near_zero():
    third = by(tf.math.igamma, [X, X, X])(*double([1, 2, 3], 1e-200))
    np.testing.assert_allclose(third, [1, -2, 1], rtol=1e-12)


@pytest.mark.parametrize("wrt", [[A], [X], [A, A], [A, X]])
def test_outside_the_domain_is_nan(wrt):
    args = double([0, -1, np.nan, 2, 2, -1, INF], [1, 1, 1, -1, np.nan, 0, INF])
    assert np.isnan(by(tf.math.igamma, wrt)(*args)).all()


def test_a_time_of_zero_gives_the_rate_no_gradient():
    f = lambda rate, a: tf.math.igamma(a, rate * 0)
    assert modes.reverse(f)(*double(2, 0.5)) == 0


def test_an_element_does_not_depend_on_its_batch():
    slope = by(tf.math.igamma, [A])
    a, x = POINTS[:8].T
    alone = [slope(*double(*point)) for point in POINTS[:8]]
    among_others = slope(*double([np.nan, *a, 1e300], [1, *x, INF]))
    np.testing.assert_array_equal(among_others[1:-1], alone)
