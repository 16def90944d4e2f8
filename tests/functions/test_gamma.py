"""log_igamma and log_igammac."""

import math

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import gamma, modes
from tests.support.compare import assert_close
from tests.support.gamma import A, X
from tests.support.oracle import derivative, exact
from tests.support.partials import by, partial

UNDERFLOWS = [(2.5, 5e3), (0.5, 1e6), (50, 1e-10), (1e4, 1.5e4), (1e4, 6e3), (1e6, 9.6e5)]
POINTS = gamma.checked_points(UNDERFLOWS, gamma.seams([0.49, 0.51]))
EXACT = {"log_igamma": gamma.log_lower, "log_igammac": gamma.log_upper}
INF, TRIGAMMA_2 = math.inf, math.pi**2 / 6 - 1


def double(*values):
    return [tf.constant(value, tf.float64) for value in values]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("wrt", [[], [A], [X], [A, A], [A, X], [X, X]])
def test_against_mpmath(name, wrt):
    # log Q(1, x) = −x has no curvature to take a relative error of.
    points = POINTS[POINTS[:, 0] != 1] if (name, wrt) == ("log_igammac", [X, X]) else POINTS
    tolerances = {"float64": 1e-11, "float32": 2e-7} if len(wrt) < 2 else {"float64": 1e-8}
    for dtype, tolerance in tolerances.items():
        held = gamma.held_by(dtype, points)
        actual = partial(getattr(tfgrads, name), wrt, held, dtype)
        assert_close(actual, exact(EXACT[name], wrt, held), tolerance, where=dtype, scale=0)


@pytest.mark.parametrize("name", EXACT)
def test_a_tiny_shape_keeps_the_digits_of_its_upper_tail(name):
    points = np.array([(1e-12, 0.1), (1e-12, 3.9), (1e-12, 5), (1e-40, 1e-9)])
    actual = partial(getattr(tfgrads, name), [], points)
    assert_close(actual, exact(EXACT[name], [], points), 1e-11, scale=0)


@pytest.mark.parametrize(
    ("wrt", "lower", "upper"),
    [
        ([], [-INF, 0], [0, -INF]),
        ([A], [-INF, 0], [0, INF]),
        ([X], [INF, 0], [0, -1]),
        ([A, A], [1 / 4 - TRIGAMMA_2, 0], [0, -TRIGAMMA_2]),
        ([A, X], [INF, 0], [0, 0]),
        ([X, X], [-INF, 0], [-1, 0]),
    ],
)
def test_limits_at_zero_and_infinity_and_nan_outside(wrt, lower, upper):
    args = double([2, 2, 0, -1, INF, np.nan, 2, 2], [0, INF, 1, 0, 1, 1, -1, np.nan])
    for f, limits in ((tfgrads.log_igamma, lower), (tfgrads.log_igammac, upper)):
        np.testing.assert_allclose(by(f, wrt)(*args), limits + [np.nan] * 6, 1e-12)


def test_the_largest_argument():
    args = double(2, 1.7e308)
    found = [by(tfgrads.log_igammac, o)(*args) for o in [[], [A], [X]]]
    np.testing.assert_allclose(found, [-1.7e308, math.log(1.7e308) - 1 + np.euler_gamma, -1], 1e-13)


@pytest.mark.parametrize(
    "steps",
    [
        "forward forward",
        "reverse forward unranked",
        pytest.param("graph reverse reverse", marks=pytest.mark.slow),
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
    expected = exact(gamma.log_upper, wrt, points)
    np.testing.assert_allclose(actual, expected, 1e-9)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_dtypes_by_keyword_and_broadcast(dtype):
    a = tf.Variable([[2.5], [2.5]], dtype=dtype)
    with tf.GradientTape() as tape:
        y = tfgrads.log_igammac(x=[50, 50, 50], a=a)
    gradient = tape.gradient(y, a)
    assert (y.dtype, y.shape, gradient.dtype, gradient.shape) == (dtype, (2, 3), dtype, (2, 1))
    slope = float(derivative(gamma.log_upper, [A], 2.5, 50))
    np.testing.assert_allclose(np.array(y, float), -44.387, 1e-2)
    np.testing.assert_allclose(np.array(gradient, float), 3 * slope, 1e-2)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"a and x must broadcast.*\(2,\) and \(3,\)"):
        tfgrads.log_igamma([1.0, 2.0], [1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="x is float64, but a is float32"):
        tfgrads.log_igammac(tf.constant(1.0), tf.constant(1.0, tf.float64))
