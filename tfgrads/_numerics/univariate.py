"""Tools for functions of one real variable whose every derivative has a formula of its own."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf
from numpy.polynomial import Polynomial

from tfgrads._core.primitive import derivatives

# Maps an order and x to the derivative of that order at x.
Tower = Callable[[int, tf.Tensor], tf.Tensor]

X = Polynomial([0.0, 1.0])


def linked(evaluate: Tower) -> Tower:
    """Make each order's gradient the next order."""
    derivative = derivatives(lambda orders, x: evaluate(orders[0], x))
    return functools.wraps(evaluate)(lambda order, x: derivative((order,), x))


def in_double(evaluate: Tower) -> Tower:
    """Evaluate in float64, which also spares narrower dtypes every overflow along the way."""
    return functools.wraps(evaluate)(
        lambda order, x: tf.cast(evaluate(order, tf.cast(x, tf.float64)), x.dtype)
    )


def horner(coefficients: Iterable[float], x: tf.Tensor) -> tf.Tensor:
    """The polynomial with these coefficients, constant term first."""
    *lower, leading = np.trim_zeros([float(c) for c in coefficients], "b") or [0.0]
    total = tf.constant(leading, x.dtype)
    for coefficient in reversed(lower):
        total = total * x + coefficient if coefficient else total * x
    return total


def select(condition: tf.Tensor, x: tf.Tensor, stand_in: float) -> tf.Tensor:
    """x where the condition holds. The stand-in keeps an unused branch's gradient free of NaN."""
    return tf.where(condition, x, tf.constant(stand_in, x.dtype))


def capped(x: tf.Tensor, limit: float) -> tf.Tensor:
    """x clipped to ±limit. NaN stays NaN, which compiled `maximum` does not promise."""
    return select(~(x < -limit), select(~(x > limit), x, limit), -limit)
