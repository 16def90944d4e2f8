"""How a unit-rate gamma sample x moves with its shape while its quantile stays fixed.

dx/dα = −(∂P/∂α) / (∂P/∂x). The density cancels on paper, so nothing underflows in the tails.

This is the implicit reparameterization of Figurnov, Mohamed and Mnih (2018). The relative error of
the slope is below 1e-11 in float64 and 1e-6 in float32, and of its own derivatives 1e-9.
"""

import math
import sys

import tensorflow as tf

from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.primitives.elementwise import derivatives, elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials
from tfgrads._core.tensors.precision import in_double, narrow, widen
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Orders
from tfgrads._numerics.special.gamma_expansions import Expansions
from tfgrads._numerics.special.gamma_weight import GammaWeight

# Past this, a sample's derivatives equal their limits at infinity, and 1 / x may underflow.
_LARGEST = 1e300


def sample_slope(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """dx/dα. A sample that underflowed to 0 stays there: all its derivatives are 0."""
    return narrow(_slope(widen(alpha), widen(x)), x.dtype)


def log_sample_slope(alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
    """d(log x)/dα, which is right where x itself underflows."""
    return narrow(_log_slope((0, 0), widen(alpha), widen(log_x)), log_x.dtype)


def sample_slope_partials(alpha: tf.Tensor, x: tf.Tensor) -> Partials:
    """The partials of `sample_slope`, through log x so that no order overflows at a tiny x."""
    alpha, x = in_double(alpha), in_double(x)
    at_zero, at_infinity = tf.equal(x, 0), x > sys.float_info.max
    x = replace_where(x > _LARGEST, x, _LARGEST)
    log_x = tf.math.log(replace_where(at_zero, x, 1))

    def in_alpha(g: tf.Tensor) -> tf.Tensor:
        return times(tf.cast(x * _log_slope((1, 0), alpha, log_x), g.dtype), g)

    def in_sample(g: tf.Tensor) -> tf.Tensor:
        slope = _log_slope((0, 0), alpha, log_x) + _log_slope((0, 1), alpha, log_x)
        is_flat = (at_zero | at_infinity) & (alpha > 0)
        return times(tf.cast(replace_where(is_flat, slope, 0), g.dtype), g)

    return in_alpha, in_sample


@compiled
def _slope_kernel(alpha: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    dtype, alpha, x = x.dtype, in_double(alpha), in_double(x)
    at_end = ((x >= 0) & (x < sys.float_info.min)) | tf.equal(x, math.inf)  # Denormals count as 0.
    inner = replace_where(at_end, x, 1)
    weight = GammaWeight(*taylor.variables((1, 0), alpha, inner))
    scaled = Expansions(weight, dtype).scaled_slope()
    slope = tf.where(at_end, x, scaled.value * inner / alpha)
    return tf.cast(keep_where(alpha > 0, slope, math.nan), dtype)


@derivatives
@specialized
def _log_slope(orders: Orders, alpha: tf.Tensor, log_x: tf.Tensor) -> tf.Tensor:
    dtype, alpha, log_x = log_x.dtype, in_double(alpha), in_double(log_x)
    vanishes = log_x > math.log(_LARGEST) + 1
    a, y = taylor.variables((orders[0] + 1, orders[1]), alpha, replace_where(vanishes, log_x, 0))
    expansions = Expansions(GammaWeight(a, taylor.exp(y), y), tf.float64 if any(orders) else dtype)
    slope = (expansions.scaled_slope() / a.shortened()).derivative()
    return tf.cast(keep_where(alpha > 0, replace_where(vanishes, slope, 0), math.nan), dtype)


_slope = elementwise_primitive(_slope_kernel, sample_slope_partials)
