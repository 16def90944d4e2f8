"""Marking parameters that lie outside a distribution's domain."""

import math

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where
from tfgrads._internals import unchecked


@unchecked()
def positive_or_nan(x: tf.Tensor, provided: tf.Tensor | bool = True) -> tf.Tensor:
    """x where it is finite and above 0, and where `provided` holds."""
    return _nan_unless((x > 0) & tf.math.is_finite(x) & provided, x)


@unchecked()
def nonnegative_or_nan(x: tf.Tensor) -> tf.Tensor:
    """x where it is finite and at least 0."""
    return _nan_unless((x >= 0) & tf.math.is_finite(x), x)


def _nan_unless(is_valid: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Adding NaN, unlike selecting it, passes on a NaN gradient."""
    return x + keep_where(is_valid, tf.zeros([], x.dtype), math.nan)
