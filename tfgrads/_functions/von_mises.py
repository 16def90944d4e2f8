"""The von Mises distribution function."""

from typing import Any

import tensorflow as tf

from tfgrads._core.arguments import float_tensors, without_autograph
from tfgrads._numerics import von_mises
from tfgrads._numerics.domain import is_nonnegative, nan_unless


@without_autograph
def von_mises_cdf(x: Any, concentration: Any, name: str | None = None) -> tf.Tensor:
    """The von Mises distribution function around 0, accurate in both tails.

    It is the integral of the density from −π to x, so it gains 1 with each full turn.
    """
    with tf.name_scope(name or "von_mises_cdf"):
        x, concentration = float_tensors(x=x, concentration=concentration)
        kappa = tf.cast(nan_unless(is_nonnegative(concentration), concentration), tf.float64)
        return tf.cast(von_mises.cdf(tf.cast(x, tf.float64), kappa), x.dtype)
