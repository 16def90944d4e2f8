"""Three expansions of the regularized incomplete gamma functions P and Q, in float64.

With the weight W = xᵃ e⁻ˣ / Γ(a + 1), each gives a factor U that neither underflows nor cancels:

    power series, for small x:        P = W U
    continued fraction, for large x:  Q = W U
    Temme's, for large a near x:      Q = Φ(−η √a) + W U,  where η² / 2 = x/a − 1 − log(x/a)

Each has a fixed length and runs on Taylor series. So every element costs the same, and no
recurrence ends on a converged value before its derivatives have converged too.
"""

import functools
import math
import operator
from fractions import Fraction

import tensorflow as tf

from tfgrads._numerics import taylor
from tfgrads._numerics.stirling import HALF_LOG_TWO_PI, log1p_minus, stirling_series
from tfgrads._numerics.taylor import Orders, Taylor

_LARGE_SHAPE = 10
_SERIES_TERMS = 32
_FRACTION_TERMS = 20
_UNIFORM_TERMS = 26
_ETA_TERMS = 16


class Point:
    """Series for a > 0, x and log x, with the expansion that serves each element."""

    def __init__(self, a: Taylor, x: Taylor, log_x: Taylor) -> None:
        self.a, self.x = a, x
        self.is_large = a.value >= _LARGE_SHAPE
        # Stirling's series needs a large argument, so a small shape is shifted up.
        self.shifted = a.with_value(tf.where(self.is_large, a.value, a.value + _LARGE_SHAPE))
        self.log_shifted = taylor.log(self.shifted)
        self.log_ratio = log_x - self.log_shifted
        self.in_series = x.value < tf.where(self.is_large, 0.36 * a.value, 4 + 0.4 * a.value)
        self.in_uniform = self.is_large & ~self.in_series & (x.value < 2.2 * a.value)
        self.in_fraction = ~(self.in_series | self.in_uniform)

    @classmethod
    def at(cls, orders: Orders, a: tf.Tensor, x: tf.Tensor) -> "Point":
        shape, argument = taylor.variables(orders, a, x)
        return cls(shape, argument, taylor.log(argument))

    def log_weight(self) -> Taylor:
        """log W. The large terms of a log x − x − log Γ(a + 1) are cancelled on paper."""
        a, x, shifted = self.a, self.x, self.shifted
        exponent = a * self.log_ratio + (shifted - x)
        is_near = self.is_large & (tf.abs(x.value - a.value) < 0.5 * a.value)
        excess = tf.where(is_near, (x.value - a.value) / a.value, tf.zeros_like(a.value))
        near = a.value * log1p_minus(taylor.constant(excess)).value
        exponent = exponent.with_value(tf.where(is_near, near, exponent.value))

        small = confined(a, ~self.is_large, 1)
        rising = functools.reduce(operator.mul, (small + k for k in range(1, _LARGE_SHAPE)))
        unshift = taylor.log(rising) - self.log_shifted * (_LARGE_SHAPE - 1)
        scale = self.log_shifted * 0.5 + stirling_series(shifted) + HALF_LOG_TWO_PI
        return exponent - scale + taylor.where(self.is_large, 0, unshift)

    def series(self) -> Taylor:
        """Σ xⁿ / ((a + 1)…(a + n)), as one fraction so that a single division is left."""
        scale = 1 / (self.a.value + _SERIES_TERMS)
        a, x = self.a * scale, confined(self.x, self.in_series, 1) * scale

        def step(top: Taylor, bottom: Taylor, n: float) -> tuple[Taylor, Taylor]:
            bottom = bottom * (a + scale * n)
            return bottom + x * top, bottom

        top, bottom = taylor.fold(step, (1, 1), _countdown(_SERIES_TERMS), a)
        return top / bottom

    def fraction(self) -> Taylor:
        """Legendre's a / (x + 1 − a + 1 (a − 1) / (x + 3 − a + 2 (a − 2) / (x + 5 − a + …)))."""
        a, x = confined(self.a, self.in_fraction, 1), confined(self.x, self.in_fraction, 9)
        scale = 1 / (x.value + _FRACTION_TERMS)
        a, base = a * scale, (x - a - 1) * scale

        def step(top: Taylor, bottom: Taylor, n: float) -> tuple[Taylor, Taylor]:
            offset = scale * n
            return (base + (offset + offset)) * top + (a - offset) * offset * bottom, top

        last = base + scale * (2 * _FRACTION_TERMS + 2)
        top, bottom = taylor.fold(step, (last, 1), _countdown(_FRACTION_TERMS), a)
        return a * bottom / top

    def uniform(self) -> tuple[Taylor, Taylor, Taylor]:
        """U, then Γ(a) over Stirling's approximation to it, then η / log(x/a).

        U = Σ βₙ ηⁿ with βₙ = dₙ₊₁ + (n + 2) βₙ₊₂ / a, from integrating by parts.
        """
        log_ratio = confined(self.log_ratio, self.in_uniform, 0)
        coefficients = [2 / math.factorial(k + 2) for k in range(_ETA_TERMS)]
        stretch = taylor.sqrt(taylor.polynomial(coefficients, log_ratio))
        eta, inverse = log_ratio * stretch, 1 / self.shifted

        def step(total: Taylor, near: Taylor, far: Taylor, n: float, d: float) -> list[Taylor]:
            beta = far * inverse * (n + 2) + d
            return [total * eta + beta, beta, near]

        rows = list(enumerate(_uniform_coefficients()[1:]))[::-1]
        total, _, beta_one = taylor.fold(step, (0, 0, 0), rows, eta)
        return total, beta_one * inverse + 1, stretch

    def scaled_slope(self) -> Taylor:
        """(∂Q/∂a) / W, which is one order shorter in a."""
        uniform, gamma_star, stretch = self.uniform()
        outer = taylor.where(self.in_series, -self.series(), self.fraction())
        factor = taylor.where(self.in_uniform, uniform, outer)
        normal = taylor.where(self.in_uniform, gamma_star.shortened() / stretch.shortened(), 0)
        growth = self.log_weight().differentiated()
        return factor.differentiated() + factor.shortened() * growth + normal


def confined(x: Taylor, inside: tf.Tensor, stand_in: float) -> Taylor:
    """x, with a harmless value where its result is not used, so that nothing there is NaN."""
    return x.with_value(replaced(~inside, stand_in, x.value))


def replaced(condition: tf.Tensor, number: float, x: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, tf.constant(number, x.dtype), x)


def _countdown(count: int) -> list[tuple[int]]:
    return [(n,) for n in range(count, 0, -1)]


@functools.cache
def _uniform_coefficients() -> list[float]:
    """dₙ in η / t = Σ dₙ ηⁿ, where t = x/a − 1 solves t t′ = η (1 + t)."""
    t = [Fraction(0), Fraction(1)]
    for n in range(2, _UNIFORM_TERMS + 2):
        t.append((t[n - 1] - sum(j * t[j] * t[n + 1 - j] for j in range(2, n))) / (n + 1))
    d = [Fraction(1)]
    for n in range(1, _UNIFORM_TERMS + 1):
        d.append(-sum((t[j + 1] * d[n - j] for j in range(1, n + 1)), Fraction(0)))
    return list(map(float, d))
