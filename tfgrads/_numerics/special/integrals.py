"""Derivatives of the named integrals: Dawson's, Spence's, Fresnel's and the exponential one.

Each function takes any order from 1 on.

The defining integrals are DLMF 7.2.5, 25.12.2, 7.2.7, 7.2.8 and 6.2.5. Through order 6 the relative
error is below 1e-12, away from the zeros.
"""

import math
from functools import partial

import tensorflow as tf

from tfgrads._numerics.series import univariate
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import X, capped, piecewise, times_power, tower
from tfgrads._numerics.special import kummer, single

_EXPINT_HAS_OVERFLOWED = 1000.0


@tower(single.dawsn)
def dawsn(order: int, x: tf.Tensor) -> tf.Tensor:
    """F(x) = x M(1, 3/2, −x²). Its equation F′ = 1 − 2xF loses a factor of x² at each order."""
    half, is_odd = order // 2, order % 2 == 0
    a, b = half + 1, 1.5 if is_odd else 0.5
    far = 400.0 if order == 1 else kummer.reach(order)

    def body(x: tf.Tensor) -> tf.Tensor:
        if order == 1:
            return 1 - 2 * x * tf.math.special.dawsn(x)
        even = float((-4) ** half * math.factorial(half)) * kummer.convergent(a, b, x * x, far)
        return x * even if is_odd else even

    def tail(x: tf.Tensor) -> tf.Tensor:
        leading = (-1) ** order * math.factorial(order) / 2
        return times_power(leading * kummer.asymptotic(a, b, x * x, far), 1 / x, order + 1)

    return univariate.mirrored(x, is_odd, (0.0, body), (math.sqrt(far), tail))


@tower(single.spence)
def spence(order: int, x: tf.Tensor) -> tf.Tensor:
    """With w = 1 − 1/x, log x = Σ wᵏ / k, and order n is (n − 1)! Σₖ₌ₙ wᵏ / k over (1 − x)ⁿ."""
    factor = float((-1) ** order * math.factorial(order - 1))
    radius = 0.01 ** (1 / max(order - 1, 1))  # Beyond it, subtracting the first terms is safe.

    def near_one(x: tf.Tensor) -> tf.Tensor:
        rest = univariate.series(lambda k: (order + k) / (order + k + 1), (x - 1) / x, radius)
        return times_power(factor / order * rest, 1 / x, order)

    def away(x: tf.Tensor) -> tf.Tensor:
        rest = tf.math.log(x)
        if order > 1:  # At 0 the power of w outgrows the logarithm.
            first_terms = polynomial([0, *(1 / k for k in range(1, order))], (x - 1) / tf.abs(x))
            rest = capped(rest, 1000.0) - first_terms
        return times_power(factor * rest / (x - 1), 1 / (x - 1), order - 1)

    low, high = 1 / (1 + radius), 1 / (1 - radius)
    return piecewise(x, (0.0, away), (low, near_one), (high, away), (math.inf, tf.zeros_like))


@tower(single.expint)
def expint(order: int, x: tf.Tensor) -> tf.Tensor:
    """Ei′(x) = exp(x) / x, for the x ≥ 0 that TensorFlow's kernel covers."""
    factor = [0, *((-1) ** k * math.perm(order - 1, k) for k in range(order))]

    def body(x: tf.Tensor) -> tf.Tensor:
        x = capped(x, _EXPINT_HAS_OVERFLOWED)
        root = tf.exp(x / 2)  # exp(x) overflows before the product does.
        return polynomial(factor, 1 / tf.abs(x)) * root * root

    return piecewise(x, (0.0, body))


@tower(partial(single.fresnel, 0.5))
def fresnel_cos(order: int, x: tf.Tensor) -> tf.Tensor:
    return _fresnel(order, x, 1)


@tower(partial(single.fresnel, 0))
def fresnel_sin(order: int, x: tf.Tensor) -> tf.Tensor:
    return _fresnel(order, x, -1j)


def _fresnel(order: int, x: tf.Tensor, turn: complex) -> tf.Tensor:
    """The real part of turn · (C + iS), whose slope is turn · exp(iπx²/2)."""
    amplitude = turn * X**0
    for _ in range(order - 1):
        amplitude = amplitude.deriv() + 1j * math.pi * X * amplitude
    quarters = _square_modulo_four(x)
    # The cosine is written as a sine, which is exactly 0 at odd x.
    terms = [
        # An exact zero of the wave holds even where its amplitude overflows.
        tf.math.multiply_no_nan(polynomial(factor, x), tf.sin(angle * (math.pi / 2)))
        for factor, angle in ((amplitude.coef.real, 1 - quarters), (-amplitude.coef.imag, quarters))
        if factor.any()
    ]
    return sum(terms[1:], terms[0])


def _square_modulo_four(x: tf.Tensor) -> tf.Tensor:
    """x² less a multiple of 4, to full precision however large x is."""
    even = 2 * tf.stop_gradient(tf.math.rint(x / 2))
    rest = x - even
    cross = 2 * (even * rest)  # Exact, since the two factors share out the digits of x.
    return cross - 4 * tf.stop_gradient(tf.math.rint(cross / 4)) + rest * rest
