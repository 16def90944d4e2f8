"""The standard normal distribution in both tails, with derivatives of every order.

The left tail goes through the Mills ratio M(z) = Φ(−z) / φ(z) = ∫₀^∞ exp(−zu − u²/2) du. Its
derivatives are moments of u, and those of its logarithm are cumulants. Laplace's continued
fraction gives the ratios of successive moments with no cancellation.

Sources: DLMF §7.8 and §7.9, and Abramowitz and Stegun 26.2.23 for the quantile's first guess. The
relative error of the first two derivatives of log Φ is about 1e-14, and grows with the order.
"""

import functools
import itertools
import math
import operator

import tensorflow as tf
from numpy.polynomial import HermiteE, Polynomial

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import X, capped, tower

_ROOT_HALF = math.sqrt(0.5)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)
_DENSITY_VANISHES = 50.0


@tower()
def _ndtr(order: int, x: tf.Tensor) -> tf.Tensor:
    x = capped(x, _DENSITY_VANISHES)
    if order == 0:
        return _cdf(x)
    hermite = HermiteE.basis(order - 1).convert(kind=Polynomial)
    root = tf.exp(x * x * -0.25)  # The density alone underflows before the product does.
    return polynomial(hermite.coef.astype(float) / _ROOT_TWO_PI, -x) * root * root


def erfcx_derivative(order: int, x: tf.Tensor) -> tf.Tensor:
    """A derivative of exp(x²) erfc(x), for use inside float64 kernels."""
    start, depth = _tail(order)
    in_tail = x > start * _ROOT_HALF
    z = keep_where(in_tail, x, start) / _ROOT_HALF
    moments = _moments(z, order + 1, depth)
    tail = (-2 * _ROOT_HALF) ** order * 2 / _ROOT_TWO_PI * moments[order] / (z + moments[1])

    x = replace_where(in_tail, x, 0.0)
    below, body = -2 / math.sqrt(math.pi), tf.exp(x * x) * tf.math.erfc(x)
    for n in range(order):
        below, body = 2 * (n + 1) * body, 2 * x * body + below
    return tf.where(in_tail, tail, body)


@tower()
def _ndtri(order: int, p: tf.Tensor) -> tf.Tensor:
    x = _quantile(p)
    if order == 0:
        return x
    factor = X**0
    for n in range(1, order):
        factor = factor.deriv() + n * X * factor
    coefficients = factor.coef.astype(float) * _ROOT_TWO_PI**order
    return polynomial(coefficients, x) * tf.exp(x * x * (order / 2))


def _cdf(x: tf.Tensor) -> tf.Tensor:
    return tf.math.erfc(x * -_ROOT_HALF) / 2


def _tail(order: int) -> tuple[float, int]:
    """Where the continued fraction takes over, and how many terms it needs from there on.

    Formulas for the body cancel more at each order, so they must stop sooner.
    """
    return (12.0, 8) if order < 2 else (4.0, 24) if order == 2 else (2.0, 72)


def _moments(z: tf.Tensor, count: int, depth: int) -> list[tf.Tensor]:
    """The moments of orders 0 to `count` of the density exp(−zu − u²/2) / M(z) on u > 0."""
    last = count + depth
    # The fixed point of the recurrence is close to the part of the fraction that is cut off.
    ratios = [2 * last / z / (1 + tf.sqrt(1 + (4 * last - 2) / z / z))]
    for k in range(last - 1, 0, -1):
        ratios.append(k / (z + ratios[-1]))
    return [tf.ones_like(z), *itertools.accumulate(ratios[::-1][:count], operator.mul)]


@tower()
def _log_ndtr(order: int, x: tf.Tensor) -> tf.Tensor:
    start, depth = _tail(order)
    in_tail = x < -start
    return tf.where(
        in_tail,
        _log_cdf_in_tail(order, keep_where(in_tail, -x, start), depth),
        _log_cdf_in_body(order, capped(replace_where(in_tail, x, 0.0), _DENSITY_VANISHES)),
    )


def _log_cdf_in_tail(order: int, z: tf.Tensor, depth: int) -> tf.Tensor:
    """Derivatives in x = −z of log M(z) − z²/2 − log √(2π)."""
    moments = _moments(z, max(order, 1), depth)
    if order == 0:
        return -(z / 2 * z + tf.math.log(z + moments[1]) + math.log(_ROOT_TWO_PI))
    cumulants: dict[int, tf.Tensor] = {}
    for n in range(1, order + 1):
        lower = (math.comb(n - 1, k - 1) * cumulants[k] * moments[n - k] for k in range(1, n))
        cumulants[n] = moments[n] - sum(lower)
    return cumulants[order] + {1: z, 2: -1}.get(order, 0)


def _log_cdf_in_body(order: int, x: tf.Tensor) -> tf.Tensor:
    if order == 0:
        right = x > 0
        smaller = _cdf(tf.where(right, -x, x))
        return tf.where(
            right, tf.math.log1p(-smaller), tf.math.log(replace_where(right, smaller, 1.0))
        )
    # The slope h = φ / Φ obeys h′ = −h (x + h). Dividing it by `root` puts off its underflow.
    root = tf.exp(x * x * -0.25)
    scaled = [root / (_cdf(x) * _ROOT_TWO_PI)]
    sums: list[tf.Tensor] = []
    for n in range(order - 1):
        sums.append(scaled[n] * root + {0: x, 1: 1}.get(n, 0))
        scaled.append(-sum(math.comb(n, k) * scaled[k] * sums[n - k] for k in range(n + 1)))
    return scaled[-1] * root


def rough_quantile(log_p: tf.Tensor) -> tf.Tensor:
    """Hastings's approximation for p up to a half, within 4.5e-4."""
    t = tf.sqrt(-2 * log_p)
    top = polynomial([2.515517, 0.802853, 0.010328], t)
    return top / polynomial([1, 1.432788, 0.189269, 0.001308], t) - t


def _quantile(p: tf.Tensor) -> tf.Tensor:
    """XLA's own `ndtri` forms 2p − 1, which loses the tails; Newton's method finds them here."""
    upper = p > 0.5
    smaller = tf.where(upper, 1 - p, p)
    in_tail = (smaller > 0) & (smaller < 0.01)
    target = tf.math.log(keep_where(in_tail, smaller, 0.01))
    x = rough_quantile(target)
    for _ in range(2):
        log_cdf = tf.math.log(_cdf(x))
        x -= (log_cdf - target) * tf.exp(log_cdf + x * x / 2) * _ROOT_TWO_PI
    body = keep_where(~((p < 0) | (p > 1)), tf.math.ndtri(replace_where(in_tail, p, 0.5)), math.nan)
    return tf.where(in_tail, tf.where(upper, -x, x), body)


ndtr = functools.partial(_ndtr, 0)  # Φ(x)
log_ndtr = functools.partial(_log_ndtr, 0)  # log Φ(x)
ndtri = functools.partial(_ndtri, 0)  # The inverse of Φ, for p strictly between 0 and 1.
