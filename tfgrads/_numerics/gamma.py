"""Every derivative of the regularized lower incomplete gamma function P(a, x)."""

import functools
import math

import tensorflow as tf

from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.primitive import derivatives
from tfgrads._numerics import taylor
from tfgrads._numerics.gamma_density import density_derivative
from tfgrads._numerics.gamma_expansions import Expansions
from tfgrads._numerics.gamma_weight import Weight, replaced
from tfgrads._numerics.taylor import Orders


@derivatives
def igamma_derivative(orders: Orders, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The derivative of these orders in a and x, not both 0, in float32 or float64."""
    return _kernel(orders)(a, x)


@functools.cache
def _kernel(orders: Orders) -> Kernel:
    m, n = orders

    def kernel(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        dtype, a, x = x.dtype, tf.cast(a, tf.float64), tf.cast(x, tf.float64)
        is_flat = tf.equal(a, math.inf) | tf.equal(x, math.inf)
        if n == 0:
            is_flat |= tf.equal(x, 0)
        inner = replaced(is_flat, 1, a), replaced(is_flat, 1, x)
        if n == 0:
            result = _in_shape(m, *inner, dtype if m == 1 else tf.float64)
        else:
            result = density_derivative((m, n - 1), *inner)
        has_limit = (a > 0) & (x >= 0) & ((a < math.inf) | (x < math.inf))
        return tf.cast(replaced(~has_limit, math.nan, replaced(is_flat, 0, result)), dtype)

    return compiled(kernel)


def _in_shape(order: int, a: tf.Tensor, x: tf.Tensor, precision: tf.DType) -> tf.Tensor:
    weight = Weight(*taylor.variables((order, 0), a, x))
    return -weight.times(Expansions(weight, precision).scaled_slope()).derivative()
