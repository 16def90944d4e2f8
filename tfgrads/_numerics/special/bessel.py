"""Derivatives of I₀, J₀, K₀ and Y₀, of any order from 1 on.

The functions of index 1 are first derivatives of these. Bessel's equation reduces every order to
the two kernels that TensorFlow has, and series take over wherever that form would cancel.

Sources: DLMF 10.2.1 and 10.25.1 (the equations), 10.2.2 and 10.25.2 (the series) and §10.17
(Hankel's expansion). Through order 6 the relative error is below 1e-11, away from the zeros.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np
import tensorflow as tf
from numpy.polynomial import Polynomial

from tfgrads._numerics.series import univariate
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import Piece, X, mirrored, piecewise, tower
from tfgrads._numerics.special import single

Kernel = Callable[[tf.Tensor], tf.Tensor]

_special = tf.math.special
MODIFIED, ORDINARY = 1, -1  # The sign of y in Bessel's equation y″ = ±y − y′ / x.
# Below this x, each derivative of K₀ and Y₀ is that of their logarithm, to float64's precision.
ONLY_THE_POLE_COUNTS = 1e-20
# Above this x, the rounding of x − π/4 in TensorFlow's J and Y would show.
_KERNELS_LOSE_THE_PHASE = 200.0
_I0_HAS_OVERFLOWED = 1000.0


@tower(partial(single.bessel_i, 0), partial(single.bessel_i, 1), xla=True)
def i0(order: int, x: tf.Tensor) -> tf.Tensor:
    scaled = reduced(order, MODIFIED, _special.bessel_i0e, _special.bessel_i1e)

    def body(x: tf.Tensor) -> tf.Tensor:
        x = univariate.capped(x, _I0_HAS_OVERFLOWED)
        root = tf.exp(x / 2)  # exp(x) overflows before I₀ does.
        return scaled(x) * root * root

    return mirrored(x, order % 2 == 1, *_from_zero(order, MODIFIED, body))


@tower(partial(single.bessel_j, 0), lambda x: -single.bessel_j(1, x))
def j0(order: int, x: tf.Tensor) -> tf.Tensor:
    body = reduced(order, ORDINARY, _special.bessel_j0, lambda x: -_special.bessel_j1(x))
    return mirrored(x, order % 2 == 1, *_from_zero(order, ORDINARY, body), *_hankel(order, 1))


@tower(partial(single.bessel_k, 0), lambda x: -single.bessel_k(1, x))
def k0(order: int, x: tf.Tensor) -> tf.Tensor:
    body = reduced(order, MODIFIED, _special.bessel_k0, lambda x: -_special.bessel_k1(x))
    return piecewise(x, logarithmic_pole(order, -1), (ONLY_THE_POLE_COUNTS, body))


@tower(partial(single.bessel_y, 0), lambda x: -single.bessel_y(1, x))
def y0(order: int, x: tf.Tensor) -> tf.Tensor:
    body = reduced(order, ORDINARY, _special.bessel_y0, lambda x: -_special.bessel_y1(x))
    pole = logarithmic_pole(order, 2 / math.pi)
    return piecewise(x, pole, (ONLY_THE_POLE_COUNTS, body), *_hankel(order, -1j))


def reduced(order: int, kind: int, value: Kernel, slope: Kernel, growth: int = 0) -> Kernel:
    """A derivative of exp(growth · x) y(x), where y″ = kind · y − y′ / x.

    `value` and `slope` compute y and y′, both times any one factor, which the result then has in
    place of the exponential.
    """
    pairs = zip(_factors(order, kind, growth), (value, slope), strict=True)
    terms = [(factor.coef, kernel) for factor, kernel in pairs if factor.coef.any()]
    return lambda x: reduce(operator.add, (polynomial(c, 1 / x) * kernel(x) for c, kernel in terms))


def logarithmic_pole(order: int, weight: float) -> Piece:
    """A derivative of weight · log x."""
    factor = weight * (-1) ** (order - 1) * math.factorial(order - 1)
    return 0.0, lambda x: univariate.times_power(factor, 1 / tf.abs(x), order)


def taylor(order: int, x: tf.Tensor, kind: int, radius: float) -> tf.Tensor:
    """A derivative of I₀ or J₀ = Σ kindᵏ (x / 2)²ᵏ / k!², for |x| up to `radius`."""
    first = (order + 1) // 2

    def ratio(step: int) -> float:
        k = first + step + 1
        return kind * (2 * k - 1) / (2 * k * (2 * k - order) * (2 * k - order - 1))

    leading = math.comb(2 * first, first) / (4 * kind) ** first
    even = leading * univariate.series(ratio, x * x, radius**2)
    return x * even if order % 2 else even


@cache
def _factors(order: int, kind: int, growth: int) -> tuple[Polynomial, Polynomial]:
    """The polynomials in 1 / x that multiply y and y′."""
    p, q = X**0, 0 * X
    for _ in range(order):
        p, q = (
            growth * p - X**2 * p.deriv() + kind * q,
            growth * q - X**2 * q.deriv() + p - X * q,
        )
    return p, q


def _from_zero(order: int, kind: int, body: Kernel) -> tuple[Piece, Piece]:
    """The power series, as far as the reduced form's poles cancel, and then that form."""
    end = order / 3
    return (0.0, lambda x: taylor(order, x, kind, end)), (end, body)


def _hankel(order: int, turn: complex) -> tuple[Piece, Piece]:
    """The real part of turn · (J₀ + iY₀) far out, where the kernels round x − π/4."""

    def wave(x: tf.Tensor) -> tf.Tensor:
        amplitude = turn * _hankel_amplitude(order)
        cosine, sine = polynomial(amplitude.real, 1 / x), polynomial(-amplitude.imag, 1 / x)
        return (cosine * tf.cos(x) + sine * tf.sin(x)) / tf.sqrt(x)

    return (_KERNELS_LOSE_THE_PHASE, wave), (math.inf, tf.zeros_like)


@cache
def _hankel_amplitude(order: int) -> np.ndarray:
    """The coefficients of A, where a derivative of J₀ + iY₀ is A(1 / x) exp(ix) / √x."""
    ratios = [-1j * (2 * k - 1) ** 2 / (8 * k) for k in range(1, 8)]
    amplitude = Polynomial(np.cumprod([(1 - 1j) / math.sqrt(math.pi), *ratios]))
    for _ in range(order):
        amplitude = (1j - X / 2) * amplitude - X**2 * amplitude.deriv()
    return amplitude.coef
