"""The samplers' values, in float64. An invalid parameter arrives as NaN."""

import math

import tensorflow as tf

from tfgrads._numerics.univariate import horner, select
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

    def propose(u: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        e = _normal_quantile(u) * spread
        log_root = tf.math.log1p(e)  # NaN below −1, which is never accepted.
        return log_root, tf.exp((log_root - e * (1 - e * (1 / 2 - e / 3))) * d * 3)

    log_draw = tf.math.log(d) + 3 * noise.until_accepted(propose, tf.math.is_nan(alpha))
    return log_draw + select(is_raised, tf.math.log(noise.uniforms()[0]) / alpha, 0.0)


@drawing
def truncated_normal(
    noise: Noise, mean: tf.Tensor, stddev: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """Robert's exponential proposal, cut off at the bounds, on both sides of the mode.

    Distances count from the mode, so they keep their digits however far away the mean is.
    """
    mode = tf.minimum(tf.maximum(mean, low), high)
    half_offset = tf.minimum(tf.abs(mode - mean) / stddev, 1e150) / 2
    rate = half_offset + tf.sqrt(tf.square(half_offset) + 1)
    below, above = (mode - low) / stddev, (high - mode) / stddev
    left, right = -tf.math.expm1(-rate * below), -tf.math.expm1(-rate * above)
    # The density over the proposal peaks at a distance of 1 / rate, or as near to it as can be.
    slack = tf.square(tf.maximum(1 / rate - tf.maximum(below, above), 0))

    def propose(u: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        signed_mass = u * right - (1 - u) * left
        distance = -tf.math.log1p(-tf.abs(signed_mass)) / rate
        chance = tf.exp((slack - tf.square(distance - 1 / rate)) / 2)
        return tf.sign(signed_mass) * distance, chance

    draws = mode + stddev * noise.until_accepted(propose, tf.math.is_nan(stddev))
    return tf.where(draws < low, low, tf.where(draws > high, high, draws))


@drawing
def von_mises(noise: Noise, kappa: tf.Tensor) -> tf.Tensor:
    """Best and Fisher's wrapped Cauchy proposal, in tan(x / 2) so that no κ is a special case.

    The density over the proposal is y exp(−y), where y = floor + κ (1 − cos x).
    """
    floor = (1 + 1 / (tf.sqrt(1 + 4 * tf.square(kappa)) + 2 * kappa)) / 2
    scale = tf.sqrt(floor / (floor + 2 * kappa))

    def propose(u: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tangent = scale * _sin_pi(u - 0.5) / _sin_pi(tf.minimum(u, 1 - u))
        square = tf.square(tangent)
        y = floor + 2 * kappa * square / (1 + square)
        return tangent, y * tf.exp(1 - y)

    return 2 * tf.atan(noise.until_accepted(propose, tf.math.is_nan(kappa)))


def _normal_quantile(u: tf.Tensor) -> tf.Tensor:
    return tf.math.erfinv(2 * u - 1) * math.sqrt(2)


def _sin_pi(x: tf.Tensor) -> tf.Tensor:
    """sin(πx) up to |x| = ½. XLA vectorizes this on a CPU, and not its own sine or tangent."""
    terms = ((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11))
    return x * horner(terms, x * x)
