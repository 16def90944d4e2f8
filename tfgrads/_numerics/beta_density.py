"""The beta density, with its derivatives of any order in a, b and x.

Everything is a multiple of the Beta(a + 1, b + 1) density, whose logarithm is smooth down to
a = b = 0 and, in Stirling's form, does not cancel at large parameters. Derivatives in x are that
density times a polynomial. At x = 0 and x = 1 they are the one-sided limits, finite or not.
"""

import functools
import math
import operator

import tensorflow as tf

from tfgrads._numerics import taylor
from tfgrads._numerics.stirling import HALF_LOG_TWO_PI, stirling_remainder
from tfgrads._numerics.taylor import Orders, Taylor

# Finite, so that 0 · log 0 is 0, and so large that every other power of 0 is 0 or infinite.
_LOG_OF_ZERO = -1e20


class Weight:
    """xᵃ yᵇ / (a b B(a, b)) with y = 1 − x, as a magnitude times a series of moderate size."""

    def __init__(self, a: Taylor, b: Taylor, x: tf.Tensor, y: tf.Tensor) -> None:
        self._a, self._b = a.value, b.value
        alpha, beta = a + 1, b + 1
        total = alpha + beta
        # How far x lies below the mean. One rounding error in it cancels between the two logs.
        self.gap = alpha.value * y - beta.value * x
        self._log_x = _log_over_mean(x, alpha.value, total.value, -self.gap)
        self._log_y = _log_over_mean(y, beta.value, total.value, self.gap)
        spread_x, spread_y = taylor.log1p(beta / alpha), taylor.log1p(alpha / beta)
        self._spread_x, self._spread_y = spread_x.value, spread_y.value
        peak = (spread_x + spread_y + taylor.log(total)) * 0.5 - _remainders(alpha, beta, total)
        self._log_peak = peak.value - HALF_LOG_TWO_PI
        log = a * spread_x.with_value(self._log_x) + b * spread_y.with_value(self._log_y) + peak
        ones = [1 / math.factorial(k) for k in range(log.degree + 1)]
        self.series = taylor.compose(log, ones) / (a + b) / (a + b + 1)

    def scale(
        self, value: tf.Tensor, x_power: tf.Tensor | None = None, y_power: tf.Tensor | None = None
    ) -> tf.Tensor:
        """`value` times the magnitude, in which other powers may replace xᵃ and yᵇ."""
        log = self._log_peak
        for power, own, log_ratio, spread in (
            (x_power, self._a, self._log_x, self._spread_x),
            (y_power, self._b, self._log_y, self._spread_y),
        ):
            log += own * log_ratio if power is None else power * log_ratio + (own - power) * spread
        root = tf.exp(0.5 * log)  # The magnitude may leave the range where the result does not.
        return root * value * root


def density_derivative(
    orders: Orders, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    """The density's mixed partial in (a, b, x), for float64 arguments in the domain."""
    in_a, in_b, in_x = orders
    series_a, series_b = taylor.variables((in_a, in_b), a, b)
    weight = Weight(series_a, series_b, x, y)
    x_roots, y_roots = _roots_at_zero(a, in_a, in_x), _roots_at_zero(b, in_b, in_x)
    factor = weight.series * series_a * series_b
    if in_x:
        polynomial = _by_product_rule(in_x, series_a, series_b, x, y, x_roots, y_roots)
        if in_x > 1:
            by_recurrence = _by_recurrence(in_x, series_a, series_b, x, y)
            polynomial = taylor.where(tf.minimum(a, b) > in_x + 1, by_recurrence, polynomial)
        factor *= polynomial
    x_power, y_power = a - (in_x + 1 - x_roots), b - (in_x + 1 - y_roots)
    result = weight.scale(factor.derivative(), x_power, y_power)
    for order, t, power in ((in_a, x, x_power), (in_b, y, y_power)):
        if order:  # A bare power of log 0.
            diverges = tf.equal(t, 0) & tf.equal(power, 0)
            result *= tf.where(diverges, tf.constant(math.inf, x.dtype), 1)
    return result


def _log_over_mean(t: tf.Tensor, own: tf.Tensor, total: tf.Tensor, excess: tf.Tensor) -> tf.Tensor:
    """log(t · total / own), where t · total = own + excess."""
    relative = excess / own
    is_near, is_zero = relative > -0.5, tf.equal(t, 0)
    ratio = tf.where(is_near | is_zero, 1 + tf.where(is_zero, t, relative), t * total / own)
    lost = tf.where(is_near, (relative - (ratio - 1)) / ratio, 0)
    return tf.where(is_zero, tf.constant(_LOG_OF_ZERO, t.dtype), tf.math.log(ratio) + lost)


def _remainders(alpha: Taylor, beta: Taylor, total: Taylor) -> Taylor:
    """Stirling's remainder for log B(alpha, beta). One stacked call keeps the graph small."""
    arguments = (alpha, beta, total)
    [stacked] = taylor.variables((total.degree,), tf.stack([t.value for t in arguments]))
    terms = stirling_remainder(stacked).terms
    rows = [tf.unstack(terms[k,], 3) for k in range(total.degree + 1)]
    first, second, both = map(taylor.compose, arguments, zip(*rows, strict=True))
    return first + second - both


def _roots_at_zero(a: tf.Tensor, in_a: int, in_x: int) -> tf.Tensor | int:
    """How many factors x the polynomial has: differentiating x⁰ does not lower its power."""
    if in_a or not in_x:
        return 0
    return tf.where(tf.equal(a, tf.floor(a)) & (a <= in_x), in_x + 1 - tf.floor(a), 0)


def _by_product_rule(
    order: int,
    a: Taylor,
    b: Taylor,
    x: tf.Tensor,
    y: tf.Tensor,
    x_roots: tf.Tensor | int,
    y_roots: tf.Tensor | int,
) -> Taylor:
    """(x y)ᵐ p⁽ᵐ⁾(x) / p(x) for the density p and m = `order`, less its roots at 0 and 1."""

    def side(parameter: Taylor, t: tf.Tensor, roots: tf.Tensor | int, count: int) -> Taylor:
        term = parameter.lift(1)
        for k in range(count):
            term *= parameter - (k + 1)
        for k in range(order - count):
            term *= t if isinstance(roots, int) else tf.where(roots > k, tf.ones_like(t), t)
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
