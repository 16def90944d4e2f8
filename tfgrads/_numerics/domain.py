"""Marking parameters that lie outside a distribution's domain."""

import math

import tensorflow as tf


def is_positive(x: tf.Tensor) -> tf.Tensor:
    """Whether x is finite and above 0."""
    return (x > 0) & (x < math.inf)


def is_nonnegative(x: tf.Tensor) -> tf.Tensor:
    """Whether x is finite and at least 0."""
    return (x >= 0) & (x < math.inf)


def nan_unless(is_valid: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """x where it is valid. Adding NaN elsewhere, unlike selecting it, passes on a NaN gradient."""
    return x + tf.where(is_valid, tf.zeros([], x.dtype), tf.constant(math.nan, x.dtype))
