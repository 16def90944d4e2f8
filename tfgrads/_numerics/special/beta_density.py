"""The beta density, with its derivatives of any order in a, b and x.

Everything is a multiple of `BetaWeight`, whose logarithm in Stirling's form does not cancel at
large parameters. Derivatives in x are that times a polynomial. At x = 0 and x = 1 they are the
one-sided limits, finite or not.

The form is that of Loader, Fast and Accurate Computation of Binomial Probabilities (2000). For
parameters from 1e-3 to 1e6, the first two orders have a relative error below 1e-10 and 1e-8.
"""

import functools
import math
import operator
from typing import TypeAlias

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series import logarithm, taylor
from tfgrads._numerics.series.stirling import HALF_LOG_TWO_PI, STIRLING
from tfgrads._numerics.series.taylor import Orders, Taylor, polynomial
from tfgrads._numerics.series.univariate import times_power

Count: TypeAlias = tf.Tensor | int

# Every argument of Γ moves up by this, to where Stirling's series holds.
_SHIFT = 9


class BetaWeight:
    """xᵃ yᵇ / (a b B(a, b)) with y = 1 − x, as a magnitude times a series of moderate size.

    The magnitude holds (x · stretch_x)ᵃ (y · stretch_y)ᵇ, whose bases are near 1 at the mean.
    """

    def __init__(self, a: Taylor, b: Taylor, x: tf.Tensor, y: tf.Tensor) -> None:
        self._a, self._b = a.value, b.value
        stretch_x, stretch_y = b / (a + _SHIFT) + 1, a / (b + _SHIFT) + 1
        self._stretch_x, self._stretch_y = stretch_x.value, stretch_y.value
        # (a + b) times x's distance from the mean. Its rounding error enters the two logarithms
        # with opposite signs, and so cancels in their weighted sum.
        excess = b.value * x - a.value * y
        x_less_one = (excess - _SHIFT * y) / (a.value + _SHIFT)
        y_less_one = (-excess - _SHIFT * x) / (b.value + _SHIFT)
        self._log_x = logarithm.log_of_base(x * stretch_x.value, x_less_one)
        self._log_y = logarithm.log_of_base(y * stretch_y.value, y_less_one)
        log = _log_remainder(a + b) - _log_remainder(a) - _log_remainder(b)
        self._log_rest = log.value + (_SHIFT - HALF_LOG_TWO_PI)
        log += a * taylor.log(stretch_x).with_value(self._log_x)
        log += b * taylor.log(stretch_y).with_value(self._log_y)
        ones = [1 / math.factorial(k) for k in range(log.degree + 1)]
        both, first, second = map(_squared_factor, (a.value + b.value, a.value, b.value))
        self.series = taylor.compose(log, ones) / (a + b) * tf.sqrt(both / (first * second))

    def scale(self, value: tf.Tensor, x_drop: Count = 0, y_drop: Count = 0) -> tf.Tensor:
        """`value` times the magnitude, with its powers of x and y lowered by these counts."""
        log = self._log_rest
        for drop, power, log_base, stretch in (
            (x_drop, self._a, self._log_x, self._stretch_x),
            (y_drop, self._b, self._log_y, self._stretch_y),
        ):
            log += (power - drop) * log_base
            if tf.is_tensor(drop) or drop:
                log += drop * logarithm.log(stretch)
        root = tf.exp(0.5 * log)  # The magnitude may leave the range where the result does not.
        return tf.where(tf.equal(root, 0), root, root * value * root)


def density_derivative(
    orders: Orders, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    """The density's mixed partial in (a, b, x), for float64 arguments in the domain."""
    in_a, in_b, in_x = orders
    series_a, series_b = taylor.variables((in_a, in_b), a, b)
    weight = BetaWeight(series_a, series_b, x, y)
    x_roots, y_roots = _roots_at_zero(a, in_a, in_x), _roots_at_zero(b, in_b, in_x)
    factor = weight.series * series_a * series_b
    if in_x:
        in_point = _by_product_rule(in_x, series_a, series_b, x, y, (x_roots, y_roots))
        if in_x > 1:
            by_recurrence = _by_recurrence(in_x, series_a, series_b, x, y)
            in_point = taylor.where(tf.minimum(a, b) > in_x + 1, by_recurrence, in_point)
        factor *= in_point
    x_drop, y_drop = in_x + 1 - x_roots, in_x + 1 - y_roots
    result = weight.scale(factor.derivative(), x_drop, y_drop)
    for order, t, power in ((in_a, x, a - x_drop), (in_b, y, b - y_drop)):
        if order:  # A derivative in the parameter brings down log t, which t⁰ does not damp.
            diverges = tf.equal(t, 0) & tf.equal(power, 0)
            result *= replace_where(diverges, tf.ones_like(t), math.inf)
    return result


def _squared_factor(z: tf.Tensor) -> tf.Tensor:
    """The square of √w · w⁸ / ((z + 1)…(z + 8)), for w = z + 9.

    It is what shifting Γ(z + 1) to Γ(w) leaves behind. As a factor, it costs no logarithm.
    """
    inverse = 1 / (z + _SHIFT)
    product = math.prod(((z + k) * inverse for k in range(2, _SHIFT)), start=(z + 1) * inverse)
    return (z + _SHIFT) / (product * product)


def _log_remainder(z: Taylor) -> Taylor:
    """log Γ(z + 1) − (z log w − w + ½ log 2π) with w = z + shift.

    The value leaves out the logarithm of the factor in `_squared_factor`; the derivatives include
    it. Each has a formula of its own, which compiles far faster than series arithmetic.
    """
    inverse = 1 / (z.value + _SHIFT)
    steps = [z.value + k for k in range(1, _SHIFT)]

    def coefficient(j: int) -> tf.Tensor:
        scaled = [c * math.comb(2 * k + j, j) * (-1) ** j for k, c in enumerate(STIRLING)]
        series = polynomial(scaled, inverse * inverse) * _power(inverse, j + 1)
        if j == 0:
            return series
        powers = functools.reduce(operator.add, (1 / _power(step, j) for step in steps))
        return series + (powers - (_SHIFT - 0.5) * _power(inverse, j)) * ((-1) ** j / j)

    return taylor.compose(z, [coefficient(j) for j in range(z.degree + 1)])


def _power(base: tf.Tensor, exponent: int) -> tf.Tensor:
    return times_power(base, base, exponent - 1)


def _roots_at_zero(a: tf.Tensor, in_a: int, in_x: int) -> Count:
    """How many factors x the polynomial has: differentiating x⁰ does not lower its power."""
    if in_a or not in_x:
        return 0
    return keep_where(tf.equal(a, tf.floor(a)) & (a <= in_x), in_x + 1 - tf.floor(a))


def _by_product_rule(
    order: int, a: Taylor, b: Taylor, x: tf.Tensor, y: tf.Tensor, roots: tuple[Count, Count]
) -> Taylor:
    """(x y)ᵐ p⁽ᵐ⁾(x) / p(x) for the density p and m = `order`, less its roots at 0 and 1."""
    x_roots, y_roots = roots

    def side(parameter: Taylor, t: tf.Tensor, roots: Count, count: int) -> Taylor:
        term = parameter.lift(1)
        for k in range(count):
            term *= parameter - (k + 1)
        for k in range(order - count):
            term *= t if isinstance(roots, int) else replace_where(roots > k, t, 1)
        return term

    terms = (
        side(a, x, x_roots, order - k) * side(b, y, y_roots, k) * (math.comb(order, k) * (-1) ** k)
        for k in range(order + 1)
    )
    return functools.reduce(operator.add, terms)


def _by_recurrence(order: int, a: Taylor, b: Taylor, x: tf.Tensor, y: tf.Tensor) -> Taylor:
    """The same from x y p′ = slope · p, which does not cancel where a and b are large."""
    slope = (a - 1) * y - (b - 1) * x
    previous, current = slope.lift(1), slope
    for m in range(1, order):
        following = (slope - m * (y - x)) * current - (a + b - (m + 1)) * (m * x * y) * previous
        previous, current = current, following
    return current
