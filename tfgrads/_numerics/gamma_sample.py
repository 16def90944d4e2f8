"""How a unit-rate gamma sample x moves with its shape while its quantile stays fixed.

dx/dα = −(∂P/∂α) / (∂P/∂x). The density cancels on paper, so nothing underflows in the tails.
"""

import functools
import math

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.declare import Partials
from tfgrads._core.primitive import derivatives, primitive
from tfgrads._numerics import taylor
from tfgrads._numerics.gamma_expansions import Point, replaced
from tfgrads._numerics.taylor import Orders

_LOG_LARGEST = 709.0


def sample_slope(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """dx/dα. A sample that underflowed to 0 stays there: all its derivatives are 0."""
    return tf.cast(_slope(tf.cast(alpha, tf.float64), tf.cast(x, tf.float64)), x.dtype)


def log_sample_slope(alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
    """d(log x)/dα, which is right where x itself underflows."""
    slope = _log_slope((0, 0), tf.cast(alpha, tf.float64), tf.cast(log_x, tf.float64))
    return tf.cast(slope, log_x.dtype)


def sample_slope_partials(alpha: tf.Tensor, x: tf.Tensor) -> Partials:
    """The partials of `sample_slope`, through log x so that no order overflows at a tiny x."""
    alpha, wide = tf.cast(alpha, tf.float64), tf.cast(x, tf.float64)
    at_zero = tf.equal(wide, 0)
    log_x = tf.math.log(replaced(at_zero, 1, wide))

    def in_alpha(g: tf.Tensor) -> tf.Tensor:
        return times(tf.cast(wide * _log_slope((1, 0), alpha, log_x), g.dtype), g)

    def in_sample(g: tf.Tensor) -> tf.Tensor:
        slope = _log_slope((0, 0), alpha, log_x) + _log_slope((0, 1), alpha, log_x)
        return times(tf.cast(replaced(at_zero, 0, slope), g.dtype), g)

    return in_alpha, in_sample


@compiled
def _slope_kernel(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    at_end = tf.equal(x, 0) | tf.equal(x, math.inf)
    inner = replaced(at_end, 1, x)
    slope = Point.at((1, 0), alpha, inner).scaled_slope().value * (inner / alpha)
    return replaced(alpha <= 0, math.nan, tf.where(at_end, x + 0 * alpha, slope))


@functools.cache
def _log_slope_kernel(orders: Orders) -> Kernel:
    def kernel(alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
        overflows = log_x > _LOG_LARGEST
        a, y = taylor.variables((orders[0] + 1, orders[1]), alpha, replaced(overflows, 0, log_x))
        slope = Point(a, taylor.exp(y), y).scaled_slope() / a.shortened()
        return replaced(alpha <= 0, math.nan, replaced(overflows, 0, slope.derivative()))

    return compiled(kernel)


_log_slope = derivatives(lambda orders, alpha, log_x: _log_slope_kernel(orders)(alpha, log_x))
_slope = primitive(_slope_kernel, sample_slope_partials)
