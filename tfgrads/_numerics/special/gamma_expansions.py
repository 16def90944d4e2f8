"""Three expansions of the regularized incomplete gamma functions P and Q, in float64.

With the weight W = xᵃ e⁻ˣ / Γ(a + 1), each gives a factor U that neither underflows nor cancels:

    power series, for small x:        P = W U
    continued fraction, for large x:  Q = W U
    Temme's, for large a near x:      Q = Φ(−η √a) + W U,  where η² / 2 = x/a − 1 − log(x/a)

Each has a fixed length and runs on Taylor series. So every element costs the same, and no
recurrence ends on a converged value before its derivatives have converged too.

Sources: DLMF 8.7.1, §8.9 and §8.12, and Gil, Segura and Temme (2012) for the recurrence in
`uniform`. For shapes from 1e-3 to 1e6, the relative error is below 1e-11 through order 2 and 1e-9
at order 3, or 1e-6 with float32's lengths.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import tensorflow as tf

from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Taylor
from tfgrads._numerics.special.gamma_weight import GammaWeight, confined


class Lengths(NamedTuple):
    series: int
    fraction: int
    uniform: int
    eta: int


# The terms that each dtype's precision needs. Only first derivatives get by with float32's.
LENGTHS = {tf.float32: Lengths(21, 11, 11, 9), tf.float64: Lengths(32, 24, 26, 16)}


class Expansions:
    """The expansions at the point of a weight, and which of them serves each element."""

    def __init__(self, weight: GammaWeight, precision: tf.DType = tf.float64) -> None:
        self.weight, self._lengths = weight, LENGTHS[precision]
        a, x = weight.a.value, weight.x.value
        self.in_series = x < tf.where(weight.is_large, 0.36 * a, 4 + 0.4 * a)
        self.in_uniform = weight.is_large & ~self.in_series & (x < 2.2 * a)
        self.in_fraction = ~(self.in_series | self.in_uniform)

    def series(self) -> Taylor:
        """Σ xⁿ / ((a + 1)…(a + n)), as one fraction so that a single division is left."""
        a, x, count = self.weight.a, self.weight.x, self._lengths.series
        scale = 1 / (a.value + count)
        a, x = a * scale, confined(x, self.in_series, 1) * scale

        def step(top: Taylor, bottom: Taylor, n: float) -> tuple[Taylor, Taylor]:
            bottom = bottom * (a + scale * n)
            return bottom + x * top, bottom

        top, bottom = taylor.fold(step, (1, 1), _countdown(count), a)
        return top / bottom

    def fraction(self) -> Taylor:
        """Legendre's a / (x + 1 − a + 1 (a − 1) / (x + 3 − a + 2 (a − 2) / (x + 5 − a + …)))."""
        a = confined(self.weight.a, self.in_fraction, 1)
        x, count = confined(self.weight.x, self.in_fraction, 9), self._lengths.fraction
        scale = 1 / (x.value + count)
        a, base = a * scale, (x - a - 1) * scale

        def step(top: Taylor, bottom: Taylor, n: float) -> tuple[Taylor, Taylor]:
            offset = scale * n
            return (base + (offset + offset)) * top + (a - offset) * offset * bottom, top

        last = base + scale * (2 * count + 2)
        top, bottom = taylor.fold(step, (last, 1), _countdown(count), a)
        return a * bottom / top

    def uniform(self) -> tuple[Taylor, Taylor, Taylor]:
        """U, then Γ(a) over Stirling's approximation to it, then η / log(x/a).

        U = Σ βₙ ηⁿ with βₙ = dₙ₊₁ + (n + 2) βₙ₊₂ / a, from integrating by parts.
        """
        log_ratio = confined(self.weight.log_ratio, self.in_uniform, 0)
        coefficients = [2 / math.factorial(k + 2) for k in range(self._lengths.eta)]
        stretch = taylor.sqrt(taylor.polynomial(coefficients, log_ratio))
        eta, inverse = log_ratio * stretch, 1 / self.weight.shifted

        def step(total: Taylor, near: Taylor, far: Taylor, n: float, d: float) -> list[Taylor]:
            beta = far * inverse * (n + 2) + d
            return [total * eta + beta, beta, near]

        rows = list(enumerate(_uniform_coefficients(self._lengths.uniform)[1:]))[::-1]
        total, _, beta_one = taylor.fold(step, (0, 0, 0), rows, eta)
        return total, beta_one * inverse + 1, stretch

    def scaled_slope(self) -> Taylor:
        """(∂Q/∂a) / W, which is one order shorter in a."""
        uniform, gamma_star, stretch = self.uniform()
        outer = taylor.where(self.in_series, -self.series(), self.fraction())
        factor = taylor.where(self.in_uniform, uniform, outer)
        normal = taylor.where(self.in_uniform, gamma_star.shortened() / stretch.shortened(), 0)
        growth = self.weight.log().differentiated()
        return factor.differentiated() + factor.shortened() * growth + normal


def _countdown(count: int) -> list[tuple[int]]:
    return [(n,) for n in range(count, 0, -1)]


@functools.cache
def _uniform_coefficients(count: int) -> list[float]:
    """dₙ in η / t = Σ dₙ ηⁿ, where t = x/a − 1 solves t t′ = η (1 + t)."""
    t = [Fraction(0), Fraction(1)]
    for n in range(2, count + 2):
        t.append((t[n - 1] - sum(j * t[j] * t[n + 1 - j] for j in range(2, n))) / (n + 1))
    d = [Fraction(1)]
    for n in range(1, count + 1):
        d.append(-sum((t[j + 1] * d[n - j] for j in range(1, n + 1)), Fraction(0)))
    return list(map(float, d))
