"""The von Mises distribution function."""

from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.precision import in_double
from tfgrads._numerics.special import von_mises
from tfgrads._numerics.special.domain import nonnegative_or_nan


@without_autograph
def von_mises_cdf(x: Any, concentration: Any, name: str | None = None) -> tf.Tensor:
    """The von Mises distribution function around 0, accurate in both tails.

    It is the integral of the density from −π to x, so it gains 1 with each full turn.
    """
    with tf.name_scope(name or "von_mises_cdf"):
        x, concentration = float_tensors(x=x, concentration=concentration)
        kappa = in_double(nonnegative_or_nan(concentration))
        return tf.cast(von_mises.cdf(in_double(x), kappa), x.dtype)
