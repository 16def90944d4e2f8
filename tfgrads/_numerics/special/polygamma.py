"""The derivatives of log Γ, each as the gradient of the one before.

They are values of the Hurwitz zeta function (DLMF 25.11.12), with a relative error below 1e-12 in
float64 and 2e-6 in float32.
"""

import math

import tensorflow as tf

from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, Partials
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.kernels import compiled_for_single
from tfgrads._numerics.series import taylor
from tfgrads._numerics.special import single
from tfgrads._numerics.special.zeta import scaled_zeta


@compiled
def _polygamma_slope(n: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """ψ⁽ⁿ⁺¹⁾(x) = (−1)ⁿ (n + 1)! ζ(n + 2, x). The order is data, so one kernel serves them all."""
    dtype = x.dtype
    n, x = in_double(n), in_double(x)
    in_domain = (n >= 0) & (n < math.inf) & tf.equal(n, tf.floor(n))
    s = keep_where(in_domain, n) + 2
    size = scaled_zeta(taylor.constant(s), x, taylor.constant(tf.math.lgamma(s)), dtype)
    result = tf.where(tf.equal(tf.floor(s / 2), s / 2), size, -size)
    return tf.cast(keep_where(in_domain, result, math.nan), dtype)


def _next_partials(n: tf.Tensor, x: tf.Tensor) -> Partials:
    return None, lambda g: times(polygamma_slope(tf.where(n < 0, n, n + 1), x), g)


def _trigamma_value(x: tf.Tensor) -> tf.Tensor:
    is_single = x.dtype == tf.float32
    return _single_trigamma(x) if is_single else _polygamma_slope(tf.constant(0, x.dtype), x)


def _trigamma_partial(x: tf.Tensor) -> Partial:
    return lambda g: times(polygamma_slope(tf.constant(1, x.dtype), x), g)


def digamma_partial(x: tf.Tensor) -> Partial:
    return lambda g: times(_trigamma(x), g)


# The slope in x of polygamma(n, x). NaN unless n is a whole number, and not negative.
polygamma_slope = elementwise_primitive(_polygamma_slope, _next_partials)
_single_trigamma = compiled_for_single(single.trigamma)
_trigamma = elementwise_primitive(_trigamma_value, _trigamma_partial)
digamma = elementwise_primitive(tf.math.digamma, digamma_partial)
