"""Tools for functions of one real variable whose every derivative has a formula of its own."""

import functools
import math
import operator
from collections.abc import Callable

import tensorflow as tf
from numpy.polynomial import Polynomial

from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.primitives.elementwise import derivatives
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._internals import unchecked
from tfgrads._numerics.kernels import compiled_for_single
from tfgrads._numerics.series.taylor import polynomial

# Maps an order and x to the derivative of that order at x.
Tower = Callable[[int, tf.Tensor], tf.Tensor]
Decorator = Callable[[Tower], Tower]
# Where a piece starts, and the function that holds from there on.
Piece = tuple[float, Callable[[tf.Tensor], tf.Tensor]]

X = Polynomial([0.0, 1.0])

_NEGLIGIBLE = 1e-17
_MOST_TERMS = 2000


def linked(evaluate: Tower) -> Tower:
    """Make each order's gradient the next order."""
    derivative = derivatives(unchecked()(lambda orders, x: evaluate(orders[0], x)))
    return functools.wraps(evaluate)(lambda order, x: derivative((order,), x))


def tower(*singles: Callable[[tf.Tensor], tf.Tensor], xla: bool = False) -> Decorator:
    """`linked`, for formulas that run in float64, which spares narrower dtypes every overflow.

    The first orders, which training runs at every step, get kernels. The others are spared the
    wait. In float32, order k is `singles[k - 1]`, compiled. In float64 it is traced, and compiled
    if `xla` has all its ops.
    """

    def decorate(evaluate: Tower) -> Tower:
        via_double = lambda order, x: tf.cast(evaluate(order, in_double(x)), x.dtype)
        kernels = {}
        for order, single in enumerate(singles, 1):
            kernels[order, tf.float32] = compiled_for_single(single)
            kernels[order, tf.float64] = compiled(functools.partial(via_double, order), xla=xla)

        @functools.wraps(evaluate)
        def derivative(order: int, x: tf.Tensor) -> tf.Tensor:
            kernel = kernels.get((order, x.dtype))
            return kernel(x) if kernel else via_double(order, x)

        return linked(derivative)

    return decorate


def capped(x: tf.Tensor, limit: float) -> tf.Tensor:
    """x clipped to ±limit. NaN stays NaN, which compiled `maximum` does not promise."""
    return replace_where(x < -limit, replace_where(x > limit, x, limit), -limit)


def piecewise(x: tf.Tensor, *pieces: Piece) -> tf.Tensor:
    """Apply each function from its start up to the next one's. Below the first start it is NaN."""
    result = tf.zeros_like(x) + math.nan
    for index, (start, function) in enumerate(pieces):
        inside = x >= start
        if index + 1 < len(pieces):
            inside &= x < pieces[index + 1][0]
        if not tf.executing_eagerly() or tf.reduce_any(inside):
            result = tf.where(inside, function(keep_where(inside, x, start)), result)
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
            return polynomial(terms, x / radius)
    raise NotImplementedError("a derivative of this order is beyond the reach of float64")


def times_power(value: tf.Tensor | float, base: tf.Tensor, exponent: int) -> tf.Tensor:
    """value · base ** exponent, where the power alone may overflow or underflow."""
    return functools.reduce(operator.mul, [base] * exponent, value)
