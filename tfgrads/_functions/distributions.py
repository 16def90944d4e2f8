"""Distribution functions, their logarithms and their inverses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.broadcasting import may_broadcast
from tfgrads._core.tensors.precision import in_double, narrow, widen
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._functions.elementary import applied, sqrt_with_finite_grads
from tfgrads._internals import unchecked
from tfgrads._numerics.quantiles import beta, gamma
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.series.univariate import X, linked
from tfgrads._numerics.special import gamma_log, normal, von_mises
from tfgrads._numerics.special.domain import nonnegative_or_nan


@without_autograph
def ndtr(x: Any, name: str | None = None) -> tf.Tensor:
    """The standard normal distribution function Φ(x), accurate far into the left tail."""
    return applied(name or "ndtr", normal.ndtr, x=x)


@without_autograph
def log_ndtr(x: Any, name: str | None = None) -> tf.Tensor:
    """log Φ(x), accurate in value and derivatives where Φ underflows and where it rounds to 1."""
    return applied(name or "log_ndtr", normal.log_ndtr, x=x)


@without_autograph
def ndtri(p: Any, name: str | None = None) -> tf.Tensor:
    """The inverse of `ndtr`, with a finite slope at 0 and 1, where its value is infinite.

    That slope is the one of `sqrt_with_finite_grads` at 0: the square root of the dtype's largest
    number, which saturates instead of overflowing, and has no further derivatives.
    """
    with tf.name_scope(name or "ndtri"):
        [p] = float_tensors(p=p)
        at_one = tf.equal(p, 1)
        at_end = tf.equal(p, 0) | at_one
        steep_zero = sqrt_with_finite_grads(keep_where(at_end, p - tf.cast(at_one, p.dtype), 0.0))
        inside = narrow(normal.ndtri(widen(replace_where(at_end, p, 0.5))), p.dtype)
        with unchecked():  # The infinite values take their slope from `steep_zero`.
            infinity = keep_where(at_one, tf.constant(math.inf, p.dtype), -math.inf)
            return tf.where(at_end, infinity + steep_zero, inside)


@without_autograph
def log_cdf_laplace(x: Any, name: str | None = None) -> tf.Tensor:
    """log P(L ≤ x) for L with density exp(−|x|) / 2, accurate in both tails.

    The second derivative jumps at 0, where it takes its value from the right, −2.
    """
    return applied(name or "log_cdf_laplace", functools.partial(_log_laplace, 0), x=x)


@without_autograph
def von_mises_cdf(x: Any, concentration: Any, name: str | None = None) -> tf.Tensor:
    """The von Mises distribution function around 0, accurate in both tails.

    It is the integral of the density from −π to x, so it gains 1 with each full turn.
    """
    with tf.name_scope(name or "von_mises_cdf"):
        x, concentration = float_tensors(x=x, concentration=concentration)
        kappa = in_double(nonnegative_or_nan(concentration))
        return tf.cast(von_mises.cdf(in_double(x), kappa), x.dtype)


@without_autograph
def log_igamma(a: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """log `tf.math.igamma(a, x)`: the log CDF at x of a gamma distribution with shape a and rate 1.

    Value and derivatives are accurate where `igamma` underflows and where it rounds to 1. They are
    NaN unless 0 < a < ∞ and x ≥ 0.
    """
    return _log_tail(name or "log_igamma", gamma_log.log_lower, a, x)


@without_autograph
def log_igammac(a: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """log `tf.math.igammac(a, x)`: the log survival function, as accurate as `log_igamma`."""
    return _log_tail(name or "log_igammac", gamma_log.log_upper, a, x)


@without_autograph
def igammainv(a: Any, p: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.igamma(a, x) = p`: the quantile of a gamma distribution with rate 1.

    It is differentiable in both arguments to any order, and NaN unless 0 < a < ∞ and 0 ≤ p ≤ 1.
    """
    quantile = lambda a, p: gamma.quantile(a, p, is_upper=False).value()
    return applied(name or "igammainv", quantile, a=a, p=p)


@without_autograph
def igammacinv(a: Any, q: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.igammac(a, x) = q`: `igammainv(a, 1 - q)`, accurate for a tiny q too."""
    quantile = lambda a, q: gamma.quantile(a, q, is_upper=True).value()
    return applied(name or "igammacinv", quantile, a=a, q=q)


@without_autograph
def betaincinv(a: Any, b: Any, p: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.betainc(a, b, x) = p`: the quantile of a beta distribution.

    It is differentiable in every argument to any order, and NaN unless 0 < a, b < ∞ and 0 ≤ p ≤ 1.
    """
    quantile = lambda a, b, p: beta.quantile(a, b, p).value()
    return applied(name or "betaincinv", quantile, a=a, b=b, p=p)


def _log_tail(scope: str, function: Callable[..., tf.Tensor], a: Any, x: Any) -> tf.Tensor:
    with tf.name_scope(scope):
        a, x = float_tensors(a=a, x=x)
        if not may_broadcast(a.shape, x.shape):
            raise ValueError(f"a and x must broadcast, but have shapes {a.shape} and {x.shape}")
        return tf.cast(function(in_double(a), in_double(x)), x.dtype)


@linked
def _log_laplace(order: int, x: tf.Tensor) -> tf.Tensor:
    right = ~(x < 0)
    survival = tf.exp(-keep_where(right, x, 0.0)) / 2
    if order == 0:
        return tf.where(right, tf.math.log1p(-survival), x - math.log(2))
    of_odds = X  # On the right the slope is the odds u of a larger draw, and u′ = −u (1 + u).
    for _ in range(order - 1):
        of_odds = of_odds.deriv() * -X * (1 + X)
    return keep_where(right, polynomial(of_odds.coef, survival / (1 - survival)), float(order == 1))
