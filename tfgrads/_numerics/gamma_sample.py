"""How a unit-rate gamma sample x moves with its shape while its quantile stays fixed.

dx/dα = −(∂P/∂α) / (∂P/∂x). The density cancels on paper, so nothing underflows in the tails.
"""

import functools
import math
import sys

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.declare import Partials
from tfgrads._core.precision import narrow, widen
from tfgrads._core.primitive import derivatives, primitive
from tfgrads._numerics import taylor
from tfgrads._numerics.gamma_expansions import Expansions
from tfgrads._numerics.gamma_weight import Weight, replaced
from tfgrads._numerics.taylor import Orders

# Larger samples have their limits at infinity, and a reciprocal that may underflow.
_LARGEST = 1e300


def sample_slope(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """dx/dα. A sample that underflowed to 0 stays there: all its derivatives are 0."""
    return narrow(_slope(widen(alpha), widen(x)), x.dtype)


def log_sample_slope(alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
    """d(log x)/dα, which is right where x itself underflows."""
    return narrow(_log_slope((0, 0), widen(alpha), widen(log_x)), log_x.dtype)


def sample_slope_partials(alpha: tf.Tensor, x: tf.Tensor) -> Partials:
    """The partials of `sample_slope`, through log x so that no order overflows at a tiny x."""
    alpha, x = tf.cast(alpha, tf.float64), tf.cast(x, tf.float64)
    at_zero, at_infinity = tf.equal(x, 0), tf.equal(x, math.inf)
    x = replaced(x > _LARGEST, _LARGEST, x)
    log_x = tf.math.log(replaced(at_zero, 1, x))

    def in_alpha(g: tf.Tensor) -> tf.Tensor:
        return times(tf.cast(x * _log_slope((1, 0), alpha, log_x), g.dtype), g)

    def in_sample(g: tf.Tensor) -> tf.Tensor:
        slope = _log_slope((0, 0), alpha, log_x) + _log_slope((0, 1), alpha, log_x)
        is_flat = (at_zero | at_infinity) & (alpha > 0)
        return times(tf.cast(replaced(is_flat, 0, slope), g.dtype), g)

    return in_alpha, in_sample


@compiled
def _slope_kernel(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    dtype, alpha, x = x.dtype, tf.cast(alpha, tf.float64), tf.cast(x, tf.float64)
    at_end = ((x >= 0) & (x < sys.float_info.min)) | tf.equal(x, math.inf)  # Denormals count as 0.
    inner = replaced(at_end, 1, x)
    scaled = Expansions(Weight(*taylor.variables((1, 0), alpha, inner)), dtype).scaled_slope()
    slope = tf.where(at_end, x, scaled.value * inner / alpha)
    return tf.cast(replaced(~(alpha > 0), math.nan, slope), dtype)


@functools.cache
def _log_slope_kernel(orders: Orders) -> Kernel:
    def kernel(alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
        dtype, alpha, log_x = log_x.dtype, tf.cast(alpha, tf.float64), tf.cast(log_x, tf.float64)
        vanishes = log_x > math.log(_LARGEST) + 1
        a, y = taylor.variables((orders[0] + 1, orders[1]), alpha, replaced(vanishes, 0, log_x))
        expansions = Expansions(Weight(a, taylor.exp(y), y), tf.float64 if any(orders) else dtype)
        slope = (expansions.scaled_slope() / a.shortened()).derivative()
        return tf.cast(replaced(~(alpha > 0), math.nan, replaced(vanishes, 0, slope)), dtype)

    return compiled(kernel)


_log_slope = derivatives(lambda orders, alpha, log_x: _log_slope_kernel(orders)(alpha, log_x))
_slope = primitive(_slope_kernel, sample_slope_partials)
