"""Derivatives of the exponentially scaled Bessel functions, of any order from 1 on.

These functions decay like a power, so the form that Bessel's equation gives loses a factor of
about 2x at each order. It is cheap, and serves the first two orders until that loss would show.

Beyond that, I0e is Kummer's function (DLMF 10.39.5) and K0e an integral (DLMF 10.32.8). Through
order 6 the relative error is below 1e-11, away from the zeros.
"""

import math
from functools import partial

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series.univariate import Piece, mirrored, piecewise, times_power, tower
from tfgrads._numerics.special import bessel, kummer, single

_special = tf.math.special
# For each order, the x past which the reduction by Bessel's equation cancels too much.
_REDUCED_FORM_ENDS = {1: 200.0, 2: 30.0}
_NEAR_ZERO = 0.01


@tower(partial(single.bessel_i_scaled, 0), xla=True)
def i0e(order: int, x: tf.Tensor) -> tf.Tensor:
    return _with_kink(order, x, mirrored(x, order % 2 == 1, *_i0e_pieces(order)))


@tower(partial(single.bessel_i_scaled, 1), xla=True)
def i1e(order: int, x: tf.Tensor) -> tf.Tensor:
    """For x > 0, I1e = I0e + I0e′."""
    lower, upper = (mirrored(x, order % 2 == 0, *_i0e_pieces(n)) for n in (order, order + 1))
    return _with_kink(order + 1, x, lower + upper)


@tower(partial(single.bessel_k_scaled, 0))
def k0e(order: int, x: tf.Tensor) -> tf.Tensor:
    return piecewise(x, *_k0e_pieces(order))


@tower(partial(single.bessel_k_scaled, 1))
def k1e(order: int, x: tf.Tensor) -> tf.Tensor:
    """K1e = K0e − K0e′."""
    return piecewise(x, *_k0e_pieces(order)) - piecewise(x, *_k0e_pieces(order + 1))


def _with_kink(order_of_i0: int, x: tf.Tensor, elsewhere: tf.Tensor) -> tf.Tensor:
    """At 0, TensorFlow takes exp(−|x|) for a constant.

    That choice stays, since it makes `log(i0e(x)) + abs(x)` right there at every order.
    """
    at_zero = tf.equal(x, 0)
    unscaled = bessel.taylor(order_of_i0, keep_where(at_zero, x, 0.0), bessel.MODIFIED, 1e-5)
    return tf.where(at_zero, unscaled, elsewhere)


def _i0e_pieces(order: int) -> list[Piece]:
    """I0e(x) = M(1/2, 1, −2x), and each derivative raises both parameters by 1."""
    a, b = order + 0.5, order + 1
    far = _REDUCED_FORM_ENDS.get(order, kummer.reach(order) / 2)
    near = _NEAR_ZERO if order in _REDUCED_FORM_ENDS else far
    leading = math.comb(2 * order, order) / (-2) ** order
    head = lambda x: leading * kummer.convergent(a, b, 2 * x, 2 * near)
    kernels = _special.bessel_i0e, _special.bessel_i1e
    body = bessel.reduced(order, bessel.MODIFIED, *kernels, growth=-1)

    def tail(x: tf.Tensor) -> tf.Tensor:
        correction = kummer.asymptotic(a, b, 2 * x, 2 * far) / math.sqrt(2 * math.pi)
        return _times_derivative_of_rsqrt(correction, order, x)

    return [(0.0, head), *([(near, body)] if near < far else []), (far, tail)]


def _k0e_pieces(order: int) -> list[Piece]:
    """K0e(x) = ∫ exp(−u²) / √(2x + u²) du over all u, which Gauss–Hermite quadrature suits."""
    far = _REDUCED_FORM_ENDS.get(order, 2.0)
    count = {1: 5, 2: 9}.get(order, 24 + order)
    kernels = _special.bessel_k0e, lambda x: -_special.bessel_k1e(x)
    body = bessel.reduced(order, bessel.MODIFIED, *kernels, growth=1)

    def tail(x: tf.Tensor) -> tf.Tensor:
        nodes, weights = (half[count:] for half in np.polynomial.hermite.hermgauss(2 * count))
        weights = weights * nodes ** (2 * order)
        weights *= math.sqrt(math.pi / 2) / weights.sum()
        pairs = zip(nodes.tolist(), weights.tolist(), strict=True)
        terms = (w / tf.sqrt(1 + u * u / 2 / x) for u, w in pairs)
        return _times_derivative_of_rsqrt(sum(terms), order, x)

    return [bessel.logarithmic_pole(order, -1), (bessel.ONLY_THE_POLE_COUNTS, body), (far, tail)]


def _times_derivative_of_rsqrt(value: tf.Tensor, order: int, x: tf.Tensor) -> tf.Tensor:
    """The value times the derivative of 1 / √x."""
    factor = math.prod(-0.5 - k for k in range(order))
    return times_power(value * factor / tf.sqrt(x), 1 / x, order)
