"""The von Mises distribution around 0, in float64, with derivatives of every order.

The density is proportional to exp(−κv), where v = 1 − cos t is the versine. Take the arc from an
angle x in [0, π] to 0 if x is near the mode, and to π if not, with t on that arc. Then

    the probability beyond x  =  p(x) ∫ exp(−κ (v(t) − v(x))) dt,  plus ½ near the mode,
    a sample's slope dx/dκ    =  ∫ (E[v] − v(t)) exp(−κ (v(t) − v(x))) dt.

Neither integrand underflows or cancels, so one quadrature serves both tails and every κ.

The slope holds the quantile fixed (Figurnov, Mohamed and Mnih, 2018). The quadrature is
Gauss–Legendre, and the series for I₀ are DLMF 10.25.2 and 10.40.1. Through order 3 the relative
error is below 1e-10.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.legendre import nodes_and_weights
from tfgrads._numerics.series.taylor import Taylor, polynomial
from tfgrads._numerics.series.univariate import linked

# Where the asymptotic series for I₀ takes over from the power series.
_LARGE_CONCENTRATION = 22.0
_SERIES_TERMS = 38
_ASYMPTOTIC_TERMS = 26
_PI_REMAINDER = math.sin(math.pi)  # π − math.pi


def cdf(x: tf.Tensor, kappa: tf.Tensor) -> tf.Tensor:
    """The integral of the density from −π to x."""
    return elementwise_primitive(_cdf_kernel, _cdf_partials)(x, kappa)


def sample_slope(x: tf.Tensor, kappa: tf.Tensor, order: int = 0, single: bool = False) -> tf.Tensor:
    """dx/dκ at a fixed quantile, or its partial derivative of some order in κ.

    With `single`, this one value has float32's accuracy, for half the work.
    """

    def partials(x: tf.Tensor, kappa: tf.Tensor) -> Partials:
        def in_angle(g: tf.Tensor) -> tf.Tensor:
            # density · slope = −∂cdf/∂κ, differentiated once in x and `order` times in κ.
            growth = kappa * sample_slope(x, kappa, order)
            rest = order * tf.sin(x) * sample_slope(x, kappa, order - 1) if order else _versine(x)
            return times(_log_mass(order + 1, kappa) + tf.sin(x) * growth + rest, g)

        return in_angle, lambda g: times(sample_slope(x, kappa, order + 1), g)

    value = functools.partial(_slope_kernel, order, single=single)
    return elementwise_primitive(value, partials)(x, kappa)


def small_sine(x: tf.Tensor) -> tf.Tensor:
    """sin x up to |x| = π/2. On a CPU, XLA vectorizes this and not its own sine."""
    return x * polynomial(((-1) ** k / math.factorial(2 * k + 1) for k in range(11)), x * x)


def _cdf_partials(x: tf.Tensor, kappa: tf.Tensor) -> Partials:
    density = tf.exp(-kappa * _versine(x) - _log_mass(0, kappa))
    return lambda g: times(density, g), lambda g: times(-density * sample_slope(x, kappa), g)


def _versine(x: tf.Tensor) -> tf.Tensor:
    return 2 * tf.square(tf.sin(x / 2))


@linked
@specialized
def _log_mass(order: int, kappa: tf.Tensor) -> tf.Tensor:
    return _log_mass_series(order, kappa).derivative()


def _log_mass_series(order: int, kappa: tf.Tensor) -> Taylor:
    """log ∫ exp(−κv) dt over the circle, which is log(2π I₀(κ)) − κ. Its slope is −E[v]."""
    is_large = kappa > _LARGE_CONCENTRATION
    [small] = taylor.variables((order,), replace_where(is_large, kappa, 0.0))
    [large] = taylor.variables((order,), keep_where(is_large, kappa, 1.0))
    power = [1 / (2**k * math.factorial(k)) ** 2 for k in range(_SERIES_TERMS)]
    ratios = ((2 * k - 1) ** 2 / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS))
    asymptotic = list(itertools.accumulate(ratios, operator.mul, initial=1.0))
    mass = taylor.where(
        is_large,
        polynomial(asymptotic, 1 / large) * math.sqrt(math.tau) / taylor.sqrt(large),
        polynomial(power, small * small) * math.tau,
    )
    return taylor.log(mass) - taylor.where(is_large, 0, small)


class _Arc:
    """The arc from an angle, in w = tan((t − x) / 4), where v is a rational function."""

    def __init__(self, x: tf.Tensor, kappa: tf.Tensor, drop: float) -> None:
        """The arc ends early where the density has fallen by the exponent `drop`."""
        self.turns = tf.stop_gradient(tf.math.rint(x / math.tau))
        x = (x - self.turns * math.tau) - self.turns * (2 * _PI_REMAINDER)
        self.is_left = x < 0
        x = tf.where(self.is_left, -x, x)
        sine = small_sine(x / 2)
        cosine = small_sine((math.pi - x) / 2) + sine * (_PI_REMAINDER / 2)
        self.versine, self._full_sine = 2 * sine * sine, 2 * sine * cosine
        self.is_near_mode = self.versine * (2 * kappa + 1) < 1
        outward = _outward_length(sine, cosine, kappa, drop)
        self._length = tf.where(self.is_near_mode, -sine / (1 + cosine), outward)

    def integral(self, integrand: Callable[[tf.Tensor], tf.Tensor], nodes: int) -> tf.Tensor:
        """∫ integrand(v(t) − v(x)) dt."""
        odd, even = 4 * self._full_sine, 8 * (1 - self.versine)
        total = tf.zeros_like(odd)
        for node, weight in zip(*nodes_and_weights(nodes), strict=True):
            w = self._length * node
            shrink = tf.math.reciprocal(w * w + 1)
            rise = (odd + w * (even - w * odd)) * w * tf.square(shrink)
            total += integrand(rise) * shrink * weight
        return 4 * self._length * total


def _outward_length(sine: tf.Tensor, cosine: tf.Tensor, kappa: tf.Tensor, drop: float) -> tf.Tensor:
    """w at π or at the early end, from the sine and cosine of x / 2."""
    is_cut = 2 * kappa * cosine * cosine > drop
    gain = drop / 2 / keep_where(is_cut, kappa, 1.0)
    end_sine, end_cosine = tf.sqrt(sine * sine + gain), tf.sqrt(tf.abs(cosine * cosine - gain))
    half_sine = gain / (end_sine * cosine + end_cosine * sine)
    cut = half_sine / (1 + end_cosine * cosine + end_sine * sine)
    return tf.where(is_cut, tf.stop_gradient(cut), cosine / (1 + sine))


@compiled
def _cdf_kernel(x: tf.Tensor, kappa: tf.Tensor) -> tf.Tensor:
    arc = _Arc(x, kappa, drop=36)
    density = tf.exp(-kappa * arc.versine - _log_mass_series(0, kappa).value)
    tail = density * arc.integral(lambda rise: tf.exp(-kappa * rise), nodes=28)
    tail += tf.cast(arc.is_near_mode, x.dtype) / 2
    return tf.where(arc.is_left, arc.turns + tail, (arc.turns + 1) - tail)


@specialized
def _slope_kernel(order: int, x: tf.Tensor, kappa: tf.Tensor, *, single: bool) -> tf.Tensor:
    drop, nodes = (20, 16) if single else (38, 28)
    arc = _Arc(x, kappa, drop + 3 * order)
    excess = -_log_mass_series(order + 1, kappa).differentiated() - arc.versine
    rate = -taylor.variables((order,), kappa)[0]
    integrand = lambda rise: ((excess - rise) * taylor.exp(rate * rise)).derivative()
    slope = arc.integral(integrand, nodes + 2 * order)
    return tf.where(arc.is_left, -slope, slope)
