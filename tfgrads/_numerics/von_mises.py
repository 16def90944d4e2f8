"""The von Mises distribution around 0, in float64, with derivatives of every order.

The density is proportional to exp(−κv), where v = 1 − cos t is the versine. An angle x splits
the half circle into two integrals, which one quadrature evaluates for every κ:

    inner = ∫₀ˣ exp(−κ v(t)) dt,    outer = ∫ₓ^π exp(−κ (v(t) − v(x))) dt.

The tail probability and the slope of a sample are sums of terms of one sign in these, and their
derivatives in κ are moments of v. So nothing cancels, in the tails or at any concentration.
"""

import functools
import math

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.declare import Partials
from tfgrads._core.primitive import primitive
from tfgrads._numerics import taylor
from tfgrads._numerics.legendre import Quadrature
from tfgrads._numerics.taylor import Taylor
from tfgrads._numerics.univariate import linked, select


def cdf(x: tf.Tensor, kappa: tf.Tensor) -> tf.Tensor:
    """The integral of the density from −π to x."""
    return primitive(_cdf_kernel, _cdf_partials)(x, kappa)


def sample_slope(x: tf.Tensor, kappa: tf.Tensor, order: int = 0) -> tf.Tensor:
    """dx/dκ at a fixed quantile, or its partial derivative of some order in κ."""

    def partials(x: tf.Tensor, kappa: tf.Tensor) -> Partials:
        def in_angle(g: tf.Tensor) -> tf.Tensor:
            # density · slope = −∂cdf/∂κ, differentiated once in x and `order` times in κ.
            growth = kappa * sample_slope(x, kappa, order)
            rest = order * tf.sin(x) * sample_slope(x, kappa, order - 1) if order else _versine(x)
            return times(_log_mass(order + 1, kappa) + tf.sin(x) * growth + rest, g)

        return in_angle, lambda g: times(sample_slope(x, kappa, order + 1), g)

    return primitive(_slope_kernel(order), partials)(x, kappa)


def _cdf_partials(x: tf.Tensor, kappa: tf.Tensor) -> Partials:
    density = tf.exp(-kappa * _versine(x) - _log_mass(0, kappa)) / 2
    return lambda g: times(density, g), lambda g: times(-density * sample_slope(x, kappa), g)


def _versine(x: tf.Tensor) -> tf.Tensor:
    return 2 * tf.square(tf.sin(x / 2))


@linked
def _log_mass(order: int, kappa: tf.Tensor) -> tf.Tensor:
    """log ∫₀^π exp(−κv) dt."""
    return _log_mass_kernel(order)(kappa)


class _Split:
    """The two integrals around an angle, and the half circle's mass, as series in κ."""

    def __init__(self, order: int, x: tf.Tensor, kappa: tf.Tensor) -> None:
        self.tangent = tf.tan(x / 2)  # It reduces x to [−π, π] exactly.
        self.is_left = self.tangent < 0
        cosine = tf.math.rsqrt(1 + tf.square(self.tangent))
        sine = tf.where(self.is_left, -self.tangent, self.tangent) * cosine
        self.versine = 2 * sine * sine
        self.decay = taylor.exp(taylor.variables((order,), kappa)[0] * -self.versine)
        self.inner = _arc(order, kappa, (0.0, 1.0), (sine, cosine))
        self.outer = _arc(order, kappa, (sine, cosine), (1.0, 0.0))
        self.mass = self.inner + self.decay * self.outer


# An angle in [0, π], as the sine and cosine of its half.
_Angle = tuple[tf.Tensor | float, tf.Tensor | float]


def _arc(order: int, kappa: tf.Tensor, start: _Angle, end: _Angle) -> Taylor:
    """∫ exp(−κ (v(t) − v(start))) dt. In w = tan((t − start) / 4) the exponent is rational."""
    sine, cosine = start
    length = _arc_length(36.0 + 3 * order, kappa, start, end)
    rule = Quadrature(30 + 2 * order)
    w = rule.nodes * length
    shrink = 1 / (1 + w * w)
    rise = 8 * w * (sine * cosine * (1 - w * w) + (cosine**2 - sine**2) * w) * shrink * shrink
    values, terms = tf.exp(-kappa * rise) * shrink, {}
    for k in range(order + 1):
        terms[k,] = rule.integral(values) * length * (4 * (-1) ** k / math.factorial(k))
        values *= rise
    return Taylor((order,), terms)


def _arc_length(drop: float, kappa: tf.Tensor, start: _Angle, end: _Angle) -> tf.Tensor:
    """w at the end, or where the exponent has fallen by `drop` if that comes first."""
    (s0, c0), (s1, c1) = start, end
    half_sine = s1 * c0 - c1 * s0
    whole = half_sine / (1 + c1 * c0 + s1 * s0)
    is_cut = 2 * kappa * half_sine * (s1 * c0 + c1 * s0) > drop
    gain = drop / 2 / select(is_cut, kappa, 1.0)
    s1, c1 = tf.sqrt(s0**2 + gain), tf.sqrt(tf.abs(c0**2 - gain))
    cut = gain / ((s1 * c0 + c1 * s0) * (1 + c1 * c0 + s1 * s0))
    return tf.where(is_cut, tf.stop_gradient(cut), whole)


@compiled
def _cdf_kernel(x: tf.Tensor, kappa: tf.Tensor) -> tf.Tensor:
    split = _Split(0, x, kappa)
    tail = (split.decay * split.outer / split.mass).value / 2
    turns = tf.round((x / 2 - tf.atan(split.tangent)) / math.pi)
    # Just past an odd multiple of π, the tail is added to a whole number that is exact.
    return tf.where(split.is_left, turns + tail, (turns + 1) - tail)


@functools.cache
def _slope_kernel(order: int) -> Kernel:
    def kernel(x: tf.Tensor, kappa: tf.Tensor) -> tf.Tensor:
        split = _Split(order + 1, x, kappa)
        inner, outer = split.inner.shortened(), split.outer.shortened()
        shortfall = split.inner.differentiated() + inner * split.versine
        slope = (split.outer.differentiated() * inner - outer * shortfall) / split.mass.shortened()
        return tf.where(split.is_left, -slope.derivative(), slope.derivative())

    return compiled(kernel)


@functools.cache
def _log_mass_kernel(order: int) -> Kernel:
    return compiled(lambda k: taylor.log(_arc(order, k, (0.0, 1.0), (1.0, 0.0))).derivative())
