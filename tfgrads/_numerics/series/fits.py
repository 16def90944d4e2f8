"""Polynomials that stand in for a smooth function, fitted when a kernel is traced.

They interpolate at Chebyshev's points, which is within a small factor of the best polynomial
(Trefethen, Approximation Theory and Approximation Practice, chapter 16). The terms that are
dropped are each below 1e-11 of the largest.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.polynomial import Chebyshev, chebyshev

from tfgrads._numerics.series.taylor import polynomial

Reference = Callable[[np.ndarray], np.ndarray]

_TOLERANCE = 1e-11
_MOST_TERMS = 48


def fitted(reference: Reference, x: tf.Tensor, end: float) -> tf.Tensor:
    """`reference(x)`, for a float64 x from 0 to `end`."""
    terms = Chebyshev.interpolate(reference, _MOST_TERMS, domain=[0, end]).coef
    kept = chebyshev.chebtrim(terms, _TOLERANCE * np.abs(terms).max())
    return polynomial(chebyshev.cheb2poly(kept), x * (2 / end) - 1)


def decaying(
    reference: Reference, x: tf.Tensor, power: float, start: float = 0, shift: float = 0
) -> tf.Tensor:
    """`reference(x)` from `start` to infinity, where it falls like x to the minus `power`.

    The power is a positive multiple of a half. The fit is in 1 / (x + shift).
    """
    inverse = tf.math.reciprocal(x + shift if shift else x)
    rest = fitted(lambda r: reference(1 / r - shift) / r**power, inverse, 1 / (start + shift))
    for _ in range(int(power)):
        rest *= inverse
    return rest * tf.sqrt(inverse) if power % 1 else rest
