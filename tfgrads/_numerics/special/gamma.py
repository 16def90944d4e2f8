"""Every derivative of the regularized lower incomplete gamma function P(a, x).

`gamma_expansions` gives those in a alone, `gamma_density` the others; each states its error.
"""

import math

import tensorflow as tf

from tfgrads._core.primitives.elementwise import derivatives
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import compiled_for_single, specialized
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Orders
from tfgrads._numerics.special import single
from tfgrads._numerics.special.gamma_density import density_derivative
from tfgrads._numerics.special.gamma_expansions import Expansions
from tfgrads._numerics.special.gamma_weight import GammaWeight

_single_density = compiled_for_single(single.gamma_density)


@derivatives
def igamma_derivative(orders: Orders, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The derivative of these orders in a and x, not both 0, in float32 or float64."""
    is_single_density = orders == (0, 1) and x.dtype == tf.float32
    return _single_density(a, x) if is_single_density else _kernel(orders, a, x)


@specialized
def _kernel(orders: Orders, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    m, n = orders
    dtype, a, x = x.dtype, in_double(a), in_double(x)
    is_flat = tf.equal(a, math.inf) | tf.equal(x, math.inf)
    if n == 0:
        is_flat |= tf.equal(x, 0)
    inner = replace_where(is_flat, a, 1), replace_where(is_flat, x, 1)
    if n == 0:
        weight = GammaWeight(*taylor.variables((m, 0), *inner))
        slope = Expansions(weight, dtype if m == 1 else tf.float64).scaled_slope()
        result = -weight.times(slope).derivative()
    else:
        result = density_derivative((m, n - 1), *inner)
    has_limit = (a > 0) & (x >= 0) & ((a < math.inf) | (x < math.inf))
    return tf.cast(keep_where(has_limit, replace_where(is_flat, result, 0), math.nan), dtype)
