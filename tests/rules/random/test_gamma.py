"""Implicit gradients of gamma samples."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import gamma, modes
from tests.support.compare import assert_close
from tests.support.gamma import A, X
from tests.support.oracle import derivative, exact
from tests.support.partials import partial
from tfgrads._numerics.special.gamma_sample import log_sample_slope, sample_slope

POINTS = gamma.checked_points([(2.5, 5e3), (50, 1e-10)])
SAMPLERS = {
    "stateful": lambda shape, alpha: tf.random.gamma(shape, alpha, dtype=alpha.dtype, seed=1),
    "stateless": lambda shape, alpha: tf.random.stateless_gamma(
        [*shape, *alpha.shape], [1, 2], alpha, dtype=alpha.dtype
    ),
}


def stock_slope(alpha, sample):
    return tf.raw_ops.RandomGammaGrad(alpha=alpha, sample=sample)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-11)])
def test_slopes_against_mpmath(dtype, tolerance):
    points = gamma.held_by(dtype, POINTS)
    expected = exact(gamma.sample_slope, [], points)
    assert_close(partial(sample_slope, [], points, dtype), expected, tolerance, scale=0)


@pytest.mark.parametrize("wrt", [[A], [X]])
def test_partials_of_the_slope_against_mpmath(wrt):
    expected = exact(gamma.sample_slope, wrt, POINTS)
    assert_close(partial(stock_slope, wrt, POINTS), expected, 1e-9, scale=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-11)])
def test_the_slope_of_the_logarithm_where_the_sample_underflows(dtype, tolerance):
    alpha, log_x = np.array([[2.0**-10, 0.25, 3, 40], [-2e4, -900, 1, 3.75]])
    expected = [
        float(gamma.sample_slope(a, x) / x) for a, x in zip(alpha, map(mp.exp, log_x), strict=True)
    ]
    actual = log_sample_slope(tf.constant(alpha, dtype), tf.constant(log_x, dtype))
    np.testing.assert_allclose(actual, expected, tolerance)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-6)])
def test_each_shape_sums_the_slopes_of_its_own_draws(sampler, dtype, tolerance):
    alpha = tf.constant([[0.9], [1000]], dtype)
    with tf.GradientTape() as tape:
        tape.watch(alpha)
        draws = SAMPLERS[sampler]([2, 3], alpha)
    slopes = np.vectorize(lambda a, x: float(gamma.sample_slope(a, x)))(
        np.array(alpha, float), np.array(draws, float)
    )
    gradient = tape.gradient(draws, alpha)
    assert gradient.dtype == dtype
    np.testing.assert_allclose(gradient, slopes.sum((0, 1)), tolerance)


@pytest.mark.parametrize(
    "steps",
    [
        "reverse reverse",
        "reverse graph forward",
        pytest.param("forward forward", marks=pytest.mark.slow),
    ],
)
def test_the_second_derivative_follows_the_quantile(steps):
    draw = lambda alpha: SAMPLERS["stateless"]([], alpha)
    alpha = tf.constant([0.05, 2, 3e4], tf.float64)
    slope = functools.partial(derivative, gamma.sample_slope)
    expected = [
        float(slope([A], a, x) + slope([X], a, x) * gamma.sample_slope(a, x))
        for a, x in zip(alpha.numpy(), draw(alpha).numpy(), strict=True)
    ]
    np.testing.assert_allclose(modes.mix(draw, steps)(alpha), expected, 1e-9)


def test_draws_that_underflow_have_finite_derivatives():
    draw = lambda alpha: tf.raw_ops.StatelessRandomGammaV2(shape=[60], seed=[1, 2], alpha=alpha)
    alpha = tf.fill([60], 1e-3)
    underflowed = draw(alpha).numpy() == 0
    assert 0 < underflowed.sum() < 60
    for steps in ("reverse", "reverse reverse"):
        derivative = modes.mix(draw, steps)(alpha).numpy()
        assert np.isfinite(derivative).all()
        assert not derivative[underflowed].any()


@pytest.mark.parametrize(("dtype", "denormal"), [("float32", 1e-41), ("float64", 1e-310)])
def test_end_points(dtype, denormal):
    slope = sample_slope(tf.constant(2, dtype), tf.constant([0, denormal, math.inf], dtype))
    np.testing.assert_allclose(slope, [0, 0, math.inf], atol=1e3 * denormal)


def test_the_partials_at_infinity_are_the_limits():
    args = tf.constant(2, tf.float64), tf.constant(math.inf, tf.float64)
    partials = [modes.reverse(stock_slope, index)(*args) for index in [A, X]]
    np.testing.assert_allclose(partials, [1 - math.pi**2 / 6, 0], 1e-11)


def test_outside_the_domain_is_nan():
    args = [
        tf.constant(v, tf.float64) for v in ([0, -1, np.nan, 2, 2, -1], [1, 1, 1, -1, np.nan, 0])
    ]
    for f in (sample_slope, modes.reverse(stock_slope, 0), modes.reverse(stock_slope, 1)):
        assert np.isnan(f(*args)).all()
