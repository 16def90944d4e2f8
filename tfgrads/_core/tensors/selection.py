"""Choosing between a tensor and a number, element by element.

A harmless stand-in for the argument of an unused branch keeps that branch's gradient free of NaN.
"""

import tensorflow as tf

from tfgrads._internals import static_shape


def keep_where(condition: tf.Tensor, x: tf.Tensor, otherwise: float = 0) -> tf.Tensor:
    return tf.raw_ops.SelectV2(condition=condition, t=x, e=tf.constant(otherwise, x.dtype))


def replace_where(condition: tf.Tensor, x: tf.Tensor, by: float = 0) -> tf.Tensor:
    return tf.raw_ops.SelectV2(condition=condition, t=tf.constant(by, x.dtype), e=x)


def filled_like(x: tf.Tensor, value: float) -> tf.Tensor:
    """Grappler would turn a Fill or OnesLike into a constant, and keep it, however large."""
    shape = static_shape(x)
    if shape is None or None in shape:
        shape = tf.shape(x, tf.int64)
    return tf.broadcast_to(tf.constant(value, x.dtype), shape)


def finite_part(x: tf.Tensor) -> tf.Tensor:
    return keep_where(tf.math.is_finite(x), x)
