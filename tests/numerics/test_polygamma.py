"""The derivatives of lgamma, digamma and polygamma, against mpmath."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support.compare import assert_close
from tests.support.partials import partial
from tfgrads._numerics.special.polygamma import polygamma_slope

INF, NAN = math.inf, math.nan
NEGATIVE = (-1000.25, -100.5, -100.3, -10.03, -0.7, -1e-3)
POINTS = np.float32([*NEGATIVE, 1e-3, 0.4, 1, 3.5, 20, 1e3, 1e6]).tolist()
TOLERANCES = [("float32", 2e-6), ("float64", 1e-12)]


def psi(n, x):
    with mp.workdps(120):
        return mp.psi(n, x)


@pytest.mark.parametrize(("dtype", "rtol"), TOLERANCES)
@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize(("f", "n"), [(tf.math.lgamma, -1), (tf.math.digamma, 0)])
def test_lgamma_and_digamma(f, n, order, dtype, rtol):
    actual = partial(f, [0] * order, np.c_[POINTS], dtype)
    assert_close(actual, np.array([psi(n + order, x) for x in POINTS]), rtol, scale=0)


@pytest.mark.parametrize(("dtype", "rtol"), TOLERANCES)
@pytest.mark.parametrize("order", [1, 2])
def test_polygamma(order, dtype, rtol):
    points = [*itertools.product((0, 1, 2, 7, 33), POINTS), (200, 80)]
    actual = partial(tf.math.polygamma, [1] * order, points, dtype)
    assert_close(actual, np.array([psi(n + order, x) for n, x in points]), rtol, scale=0)


def test_a_far_negative_argument_costs_no_long_loop():
    x = -1e15 - 0.25
    np.testing.assert_allclose(partial(tf.math.digamma, [0], [(x,)]), 2 * math.pi**2, 1e-14)


def test_trigamma_over_the_whole_range_of_float32():
    sizes = np.geomspace(1e-18, 1e37, 300)
    fractions = -(np.geomspace(1e-3, 1e6, 100).round() + np.linspace(0.1, 0.9, 100))
    points = np.float32([*sizes, *-sizes[sizes < 1], *fractions]).tolist()
    exact = [psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - psi(1, 1 - x) for x in points]
    actual = partial(tf.math.digamma, [0], np.c_[points], "float32")
    assert_close(actual, np.array(exact), 1e-7, scale=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_poles_and_limits(dtype):
    points = np.c_[[0, -2, -1e30, INF, -INF, NAN]]
    np.testing.assert_equal(partial(tf.math.digamma, [0], points, dtype), [INF] * 3 + [0, NAN, NAN])
    assert np.isnan(partial(tf.math.digamma, [0, 0], points[:2], dtype)).all()


def test_an_order_that_is_not_a_natural_number_gives_nan():
    n = tf.constant([-1, 0.5, NAN, INF], tf.float64)
    slope = lambda x: polygamma_slope(n, x)
    for wrt in ([], [0]):
        assert np.isnan(partial(slope, wrt, np.full((4, 1), 1.5))).all()


def test_the_order_keeps_its_none():
    n, x = tf.constant(1.0), tf.constant(2.5)
    with tf.GradientTape() as outer:
        outer.watch(n)
        with tf.GradientTape() as tape:
            tape.watch([n, x])
            y = tf.math.polygamma(n, x)
        in_n, in_x = tape.gradient(y, [n, x])
    assert in_n is None
    assert outer.gradient(in_x, n) is None


@pytest.mark.parametrize("f", [tf.math.lgamma, tf.math.digamma])
def test_an_unused_pole_contributes_zero(f):
    guarded = lambda x: tf.where(x > 0.5, f(x), 0)
    for wrt in ([0], [0, 0]):
        assert not partial(guarded, wrt, [(0,), (-3,)]).any()
