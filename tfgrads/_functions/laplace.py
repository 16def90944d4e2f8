"""The logarithm of the standard Laplace distribution function."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import X, linked


@without_autograph
def log_cdf_laplace(x: Any, name: str | None = None) -> tf.Tensor:
    """log P(L ≤ x) for L with density exp(−|x|) / 2, accurate in both tails.

    The second derivative jumps at 0, where it takes its value from the right, −2.
    """
    with tf.name_scope(name or "log_cdf_laplace"):
        [x] = float_tensors(x=x)
        return narrow(_log_cdf(0, widen(x)), x.dtype)


@linked
def _log_cdf(order: int, x: tf.Tensor) -> tf.Tensor:
    right = ~(x < 0)
    survival = tf.exp(-keep_where(right, x, 0.0)) / 2
    if order == 0:
        return tf.where(right, tf.math.log1p(-survival), x - math.log(2))
    of_odds = X  # On the right the slope is the odds u of a larger draw, and u′ = −u (1 + u).
    for _ in range(order - 1):
        of_odds = of_odds.deriv() * -X * (1 + X)
    return keep_where(right, polynomial(of_odds.coef, survival / (1 - survival)), float(order == 1))
