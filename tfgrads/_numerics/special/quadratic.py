"""Sums and differences of squares that neither overflow nor cancel, at any order.

Scales and anchors are constants to autodiff. Each identity holds for any value of them, and each
result is within a few units in the last place (Goldberg, 1991, on (1 − x)(1 + x)).
"""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.masks import masked_product
from tfgrads._core.tensors.precision import largest

_ops = tf.raw_ops


def one_minus_square(x: tf.Tensor, one: tf.Tensor | float = 1.0) -> tf.Tensor:
    """1 − x². The plain form cancels near ±1, and the derivative of (1 − x)(1 + x) near 0."""
    anchor = tf.stop_gradient(tf.cast(tf.math.rint(tf.math.real(x)), x.dtype))
    return (one - anchor * x) + x * (anchor - x)


def shrunk(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x·r and a factor r, which is 1 up to |x| = 2 and keeps |x·r| near 2 beyond.

    An infinite x counts as the largest number.
    """
    limit = largest(x.dtype)
    if x.dtype.is_complex:
        size = tf.maximum(tf.abs(tf.math.real(x)), tf.abs(tf.math.imag(x)))
    else:
        size = tf.abs(x)
        x = tf.where(tf.math.is_inf(x), tf.stop_gradient(tf.sign(x)) * limit, x)
    factor = 2 / tf.clip_by_value(tf.stop_gradient(size), 2, limit / 4)
    factor = tf.cast(factor, x.dtype)
    return x * factor, factor


def direction(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The cosine and sine of the angle of (x, y), and its length; all 0 at the origin."""
    limit = largest(x.dtype)
    x, y = (_ops.Maximum(x=_ops.Minimum(x=z, y=limit), y=-limit) for z in (x, y))
    size = tf.stop_gradient(_ops.Maximum(x=_ops.Abs(x=x), y=_ops.Abs(x=y)))
    u, v = (_ops.DivNoNan(x=z, y=size) for z in (x, y))
    squares = _ops.AddV2(x=_ops.Square(x=u), y=_ops.Square(x=v))  # At least 1, but at the origin.
    length = _ops.Sqrt(x=_ops.Maximum(x=squares, y=0.5))
    return _ops.RealDiv(x=u, y=length), _ops.RealDiv(x=v, y=length), _ops.Mul(x=length, y=size)


# The slopes of real inverse functions. Each has a rule of its own, because differentiating its ops
# would cancel near 0 or underflow for large x.
asin_slope: Callable[[tf.Tensor], tf.Tensor] = elementwise_primitive(
    lambda x: tf.math.rsqrt((1 - x) * (1 + x)),
    lambda x: lambda g: times(x * asin_slope(x) ** 3, g),
)
atanh_slope: Callable[[tf.Tensor], tf.Tensor] = elementwise_primitive(
    lambda x: tf.math.reciprocal((1 - x) * (1 + x)),
    lambda x: lambda g: _times_growth(x, atanh_slope(x), g),
)
atan_slope: Callable[[tf.Tensor], tf.Tensor] = elementwise_primitive(
    lambda x: tf.math.reciprocal(tf.square(x) + 1),
    lambda x: lambda g: -_times_growth(x, atan_slope(x), g),
)


def _times_growth(x: tf.Tensor, slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """2 x slope² g, in an order that keeps every factor in range."""
    return times(masked_product(x, slope) * slope * 2, g)
