"""Tools for functions of one real variable whose every derivative has a formula of its own."""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf
from numpy.polynomial import Polynomial

from tfgrads._core.compiled import compiled
from tfgrads._core.primitive import derivatives

# Maps an order and x to the derivative of that order at x.
Tower = Callable[[int, tf.Tensor], tf.Tensor]
# Where a piece starts, and the function that holds from there on.
Piece = tuple[float, Callable[[tf.Tensor], tf.Tensor]]

X = Polynomial([0.0, 1.0])

_NEGLIGIBLE = 1e-17
_MOST_TERMS = 2000


def linked(evaluate: Tower) -> Tower:
    """Make each order's gradient the next order."""
    derivative = derivatives(lambda orders, x: evaluate(orders[0], x))
    return functools.wraps(evaluate)(lambda order, x: derivative((order,), x))


def in_double(evaluate: Tower) -> Tower:
    """Evaluate in float64, which also spares narrower dtypes every overflow along the way."""
    return functools.wraps(evaluate)(
        lambda order, x: tf.cast(evaluate(order, tf.cast(x, tf.float64)), x.dtype)
    )


def compiled_at(*orders: int) -> Callable[[Tower], Tower]:
    """Compile the orders that training runs at every step. The others are spared the wait."""

    def decorate(evaluate: Tower) -> Tower:
        kernels = {order: compiled(functools.partial(evaluate, order)) for order in orders}
        return functools.wraps(evaluate)(
            lambda order, x: kernels[order](x) if order in kernels else evaluate(order, x)
        )

    return decorate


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


def piecewise(x: tf.Tensor, *pieces: Piece) -> tf.Tensor:
    """Apply each function from its start up to the next one's. Below the first start it is NaN."""
    result = tf.zeros_like(x) + math.nan
    for index, (start, function) in enumerate(pieces):
        inside = x >= start
        if index + 1 < len(pieces):
            inside &= x < pieces[index + 1][0]
        if not tf.executing_eagerly() or tf.reduce_any(inside):
            result = tf.where(inside, function(select(inside, x, start)), result)
    return result


def mirrored(x: tf.Tensor, odd: bool, *pieces: Piece) -> tf.Tensor:
    """An odd or even function, from its pieces for x ≥ 0."""
    negative = x < 0
    right = piecewise(tf.where(negative, -x, x), *pieces)
    return tf.where(negative, -right, right) if odd else right


def series(ratio: Callable[[int], float], x: tf.Tensor, radius: float) -> tf.Tensor:
    """Σ cₖ xᵏ for c₀ = 1 and cₖ₊₁ = cₖ · ratio(k), with as many terms as |x| ≤ radius needs."""
    terms, largest = [1.0], 1.0
    for k in range(_MOST_TERMS):
        terms.append(terms[-1] * ratio(k) * radius)
        largest = max(largest, abs(terms[-1]))
        if abs(terms[-1]) < _NEGLIGIBLE * largest:
            return horner(terms, x / radius)
    raise NotImplementedError("a derivative of this order is beyond the reach of float64")


def times_power(value: tf.Tensor | float, base: tf.Tensor, exponent: int) -> tf.Tensor:
    """value · base ** exponent, where the power alone may overflow or underflow."""
    return functools.reduce(operator.mul, [base] * exponent, value)
