"""The sigmoid and tanh. Slopes are taken from the input, as the output rounds to its limit."""

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import X, linked


@linked
def sigmoid(order: int, x: tf.Tensor) -> tf.Tensor:
    if order:
        return _tanh_derivative(order, x / 2) / 2 ** (order + 1)
    decay = _decay(x)
    smaller = decay / (1 + decay)
    return tf.where(x < 0, smaller, 1 - smaller)


@linked
def tanh(order: int, x: tf.Tensor) -> tf.Tensor:
    if order:
        return _tanh_derivative(order, x)
    # If these ops are differentiated without the rule, 1 − |tanh| keeps the slope that 1 − tanh²
    # would lose.
    decay = _decay(2 * x)
    gap = 2 * decay / (1 + decay)
    near_zero = tf.abs(x) < 1
    outer = tf.where(x < 0, gap - 1, 1 - gap)
    return tf.where(near_zero, tf.raw_ops.Tanh(x=keep_where(near_zero, x, 0.0)), outer)


def _tanh_derivative(order: int, x: tf.Tensor) -> tf.Tensor:
    """sech²(x) times a polynomial in tanh(x)."""
    decay = _decay(x)
    sech = 2 * decay / (1 + decay * decay)
    if order == 1:
        return sech * sech
    factor = X**0
    for _ in range(order - 1):
        factor = (factor * (1 - X**2)).deriv()
    return polynomial(factor.coef, tf.raw_ops.Tanh(x=x)) * sech * sech


def _decay(x: tf.Tensor) -> tf.Tensor:
    """exp(−|x|), with the right-hand slope at 0 where `abs` would give none."""
    return tf.exp(tf.where(x < 0, x, -x))
