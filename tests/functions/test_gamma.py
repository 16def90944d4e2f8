"""log_igamma and log_igammac."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import gamma, modes

UNDERFLOWS = [(2.5, 5e3), (0.5, 1e6), (50, 1e-10), (1e4, 1.5e4), (1e4, 6e3), (1e6, 9.6e5)]
POINTS = gamma.checked_points(UNDERFLOWS, gamma.seams([0.49, 0.51]))
EXACT = {"log_igamma": gamma.log_lower, "log_igammac": gamma.log_upper}
INF, TRIGAMMA_2 = math.inf, math.pi**2 / 6 - 1


def double(*values):
    return [tf.constant(value, tf.float64) for value in values]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("orders", [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)])
def test_against_mpmath(name, orders):
    f = gamma.partial(getattr(tfgrads, name), orders)
    exact = functools.partial(gamma.derivative, EXACT[name], orders)
    # log Q(1, x) = −x has no curvature to take a relative error of.
    points = POINTS[POINTS[:, 0] != 1] if (name, orders) == ("log_igammac", (0, 2)) else POINTS
    gamma.assert_accurate(f, exact, points, "float64", 1e-11 if sum(orders) < 2 else 1e-8)
    if sum(orders) < 2:
        gamma.assert_accurate(f, exact, points, "float32", 2e-7)


@pytest.mark.parametrize("name", EXACT)
def test_a_tiny_shape_keeps_the_digits_of_its_upper_tail(name):
    points = np.array([(1e-12, 0.1), (1e-12, 3.9), (1e-12, 5), (1e-40, 1e-9)])
    exact = functools.partial(gamma.derivative, EXACT[name], (0, 0))
    gamma.assert_accurate(getattr(tfgrads, name), exact, points, "float64", 1e-11)


@pytest.mark.parametrize(
    ("orders", "lower", "upper"),
    [
        ((0, 0), [-INF, 0], [0, -INF]),
        ((1, 0), [-INF, 0], [0, INF]),
        ((0, 1), [INF, 0], [0, -1]),
        ((2, 0), [1 / 4 - TRIGAMMA_2, 0], [0, -TRIGAMMA_2]),
        ((1, 1), [INF, 0], [0, 0]),
        ((0, 2), [-INF, 0], [-1, 0]),
    ],
)
def test_limits_at_zero_and_infinity_and_nan_outside(orders, lower, upper):
    args = double([2, 2, 0, -1, INF, np.nan, 2, 2], [0, INF, 1, 0, 1, 1, -1, np.nan])
    for f, limits in ((tfgrads.log_igamma, lower), (tfgrads.log_igammac, upper)):
        np.testing.assert_allclose(gamma.partial(f, orders)(*args), limits + [np.nan] * 6, 1e-12)


def test_the_largest_argument():
    args = double(2, 1.7e308)
    found = [gamma.partial(tfgrads.log_igammac, o)(*args) for o in [(0, 0), (1, 0), (0, 1)]]
    np.testing.assert_allclose(found, [-1.7e308, math.log(1.7e308) - 1 + np.euler_gamma, -1], 1e-13)


@pytest.mark.parametrize(
    "steps",
    [
        "forward forward",
        "reverse forward unranked",
        "graph reverse reverse",
        "reverse xla",
        "saved reverse",
        pytest.param("saved reverse reverse", marks=pytest.mark.slow),
    ],
)
def test_other_modes_with_the_rules_off(steps, tmp_path):
    points = [(0.3, 0.2), (2.5, 5e3), (40, 44), (40, 3)]
    f, args = tfgrads.log_igammac, double(*np.transpose(points))
    wrt = [0, 1][: modes.order_of(steps)]
    with tfgrads.enabled(False):
        if "saved" in steps:
            f = modes.saved_and_loaded(f, args, tmp_path)
        actual = modes.mix(f, steps.removeprefix("saved"), wrt)(*args)
    orders = wrt.count(0), wrt.count(1)
    expected = [float(gamma.derivative(gamma.log_upper, orders, *point)) for point in points]
    np.testing.assert_allclose(actual, expected, 1e-9)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_dtypes_by_keyword_and_broadcast(dtype):
    a = tf.Variable([[2.5], [2.5]], dtype=dtype)
    with tf.GradientTape() as tape:
        y = tfgrads.log_igammac(x=[50, 50, 50], a=a)
    gradient = tape.gradient(y, a)
    assert (y.dtype, y.shape, gradient.dtype, gradient.shape) == (dtype, (2, 3), dtype, (2, 1))
    slope = float(gamma.derivative(gamma.log_upper, (1, 0), 2.5, 50))
    np.testing.assert_allclose(np.array(y, float), -44.387, 1e-2)
    np.testing.assert_allclose(np.array(gradient, float), 3 * slope, 1e-2)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"a and x must broadcast.*\(2,\) and \(3,\)"):
        tfgrads.log_igamma([1.0, 2.0], [1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="x is float64, but a is float32"):
        tfgrads.log_igammac(tf.constant(1.0), tf.constant(1.0, tf.float64))
