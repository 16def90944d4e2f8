"""Sums and differences of squares that neither overflow nor cancel, at any order.

Scales and anchors are constants to autodiff. Each identity holds for any value of them.
"""

import tensorflow as tf

from tfgrads._core.precision import largest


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


def reciprocal_of_one_plus_square(x: tf.Tensor) -> tf.Tensor:
    """1 / (1 + x²) for real x."""
    u, r = shrunk(x)
    return r / (r * r + u * u) * r


def direction(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """(x, y) as (u, v)·scale with max(|u|, |v|) = 1, and a mask of the origin.

    The origin itself gets a harmless stand-in.
    """
    size = tf.stop_gradient(tf.maximum(tf.abs(x), tf.abs(y)))
    origin = tf.equal(size, 0)
    scale = tf.where(origin, tf.ones_like(size), size)

    def part(z: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_inf(z), tf.stop_gradient(tf.sign(z)), z / scale)

    return tf.where(origin, scale, part(x)), part(y), scale, origin
