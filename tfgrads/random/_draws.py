"""The samplers' values, in float64. An invalid parameter arrives as NaN."""

import math

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series.univariate import capped
from tfgrads._numerics.special.von_mises import small_sine
from tfgrads.random._noise import Noise, drawing


@drawing
def normal(noise: Noise) -> tf.Tensor:
    return _normal_quantile(noise.uniforms()[0])


@drawing
def log_gamma(noise: Noise, alpha: tf.Tensor) -> tf.Tensor:
    """Marsaglia and Tsang's d (1 + e)³ for a normal e. A shape below 1 is raised by 1 for it."""
    is_raised = alpha < 1
    d = tf.where(is_raised, alpha + 1, alpha) - 1 / 3
    spread = tf.math.rsqrt(d) / 3

    def chance(u: tf.Tensor) -> tf.Tensor:
        e = _normal_quantile(u) * spread  # Below −1 the chance is NaN, which never passes.
        return tf.exp((tf.math.log1p(e) - e * (1 - e * (1 / 2 - e / 3))) * d * 3)

    e = _normal_quantile(noise.accepted(chance, tf.math.is_nan(alpha))) * spread
    log_draw = tf.math.log(d) + 3 * tf.math.log1p(e)
    return log_draw + keep_where(is_raised, tf.math.log(noise.uniforms()[0]) / alpha, 0.0)


@drawing
def truncated_normal(
    noise: Noise, mean: tf.Tensor, stddev: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """Robert's exponential proposal, cut off at the bounds, on both sides of the mode.

    Distances count from the mode, so they keep their digits however far away the mean is.
    """
    mode = tf.minimum(tf.maximum(mean, low), high)
    half_gap = capped(tf.abs(mode - mean) / stddev, 1e150) / 2
    rate = half_gap + tf.sqrt(tf.square(half_gap) + 1)
    below, above = (mode - low) / stddev, (high - mode) / stddev
    left, right = -tf.math.expm1(-rate * below), -tf.math.expm1(-rate * above)
    # The density over the proposal peaks at a distance of 1 / rate, or as near to it as can be.
    slack = tf.square(tf.maximum(1 / rate - tf.maximum(below, above), 0))

    def offset(u: tf.Tensor) -> tf.Tensor:
        signed_mass = u * right - (1 - u) * left
        return -tf.sign(signed_mass) * tf.math.log1p(-tf.abs(signed_mass)) / rate

    def chance(u: tf.Tensor) -> tf.Tensor:
        return tf.exp((slack - tf.square(tf.abs(offset(u)) - 1 / rate)) / 2)

    draws = mode + stddev * offset(noise.accepted(chance, tf.math.is_nan(stddev)))
    return tf.where(draws < low, low, tf.where(draws > high, high, draws))


@drawing
def von_mises(noise: Noise, kappa: tf.Tensor) -> tf.Tensor:
    """Best and Fisher's wrapped Cauchy proposal, in tan(x / 2) so that no κ is a special case.

    The density over the proposal is y exp(−y), where y = floor + κ (1 − cos x).
    """
    floor = (1 + 1 / (tf.sqrt(1 + 4 * tf.square(kappa)) + 2 * kappa)) / 2
    squared_scale = floor / (floor + 2 * kappa)

    def chance(u: tf.Tensor) -> tf.Tensor:
        square = tf.square(small_sine((u - 0.5) * math.pi))
        scaled = squared_scale * square
        y = floor + 2 * kappa * scaled / (scaled + (1 - square))
        return y * tf.exp(1 - y)

    u = noise.accepted(chance, tf.math.is_nan(kappa))
    tangent = small_sine((u - 0.5) * math.pi) / small_sine(tf.minimum(u, 1 - u) * math.pi)
    return 2 * tf.atan(tf.sqrt(squared_scale) * tangent)


def _normal_quantile(u: tf.Tensor) -> tf.Tensor:
    return tf.math.erfinv(2 * u - 1) * math.sqrt(2)
