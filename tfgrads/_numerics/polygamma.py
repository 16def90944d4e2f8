"""The derivatives of log Γ, each as the gradient of the one before."""

import math

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.compiled import compiled
from tfgrads._core.declare import Partial, Partials
from tfgrads._core.primitive import primitive
from tfgrads._numerics import taylor
from tfgrads._numerics.zeta import scaled_zeta


@compiled
def _polygamma_slope(n: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """ψ⁽ⁿ⁺¹⁾(x) = (−1)ⁿ (n + 1)! ζ(n + 2, x). The order is data, so one kernel serves them all."""
    dtype = x.dtype
    n, x = tf.cast(n, tf.float64), tf.cast(x, tf.float64)
    in_domain = (n >= 0) & (n < math.inf) & tf.equal(n, tf.floor(n))
    s = tf.where(in_domain, n, 0) + 2
    size = scaled_zeta(taylor.constant(s), x, taylor.constant(tf.math.lgamma(s)), dtype)
    result = tf.where(tf.equal(tf.floor(s / 2), s / 2), size, -size)
    return tf.cast(tf.where(in_domain, result, math.nan), dtype)


def _next_partials(n: tf.Tensor, x: tf.Tensor) -> Partials:
    return None, lambda g: times(polygamma_slope(tf.where(n < 0, n, n + 1), x), g)


def digamma_partial(x: tf.Tensor) -> Partial:
    return lambda g: times(polygamma_slope(tf.zeros([], x.dtype), x), g)


# The slope in x of polygamma(n, x). NaN unless n is a whole number, and not negative.
polygamma_slope = primitive(_polygamma_slope, _next_partials)
digamma = primitive(tf.math.digamma, digamma_partial)
