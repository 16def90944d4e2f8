"""The inverses of the regularized incomplete gamma and beta functions."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.broadcasting import may_broadcast
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._numerics.quantiles import beta, gamma


@without_autograph
def igammainv(a: Any, p: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.igamma(a, x) = p`: the quantile of a gamma distribution with rate 1.

    It is differentiable in both arguments to any order, and NaN unless 0 < a < ∞ and 0 ≤ p ≤ 1.
    """
    with tf.name_scope(name or "igammainv"):
        return _applied(functools.partial(gamma.quantile, is_upper=False), a=a, p=p)


@without_autograph
def igammacinv(a: Any, q: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.igammac(a, x) = q`: `igammainv(a, 1 - q)`, accurate for a tiny q too."""
    with tf.name_scope(name or "igammacinv"):
        return _applied(functools.partial(gamma.quantile, is_upper=True), a=a, q=q)


@without_autograph
def betaincinv(a: Any, b: Any, p: Any, name: str | None = None) -> tf.Tensor:
    """The x with `tf.math.betainc(a, b, x) = p`: the quantile of a beta distribution.

    It is differentiable in every argument to any order, and NaN unless 0 < a, b < ∞ and 0 ≤ p ≤ 1.
    """
    with tf.name_scope(name or "betaincinv"):
        return _applied(beta.quantile, a=a, b=b, p=p)


def _applied(function: Callable[..., tf.Tensor], **arguments: Any) -> tf.Tensor:
    tensors = float_tensors(**arguments)
    if not may_broadcast(*(x.shape for x in tensors)):
        names, shapes = ", ".join(arguments), ", ".join(str(x.shape) for x in tensors)
        raise ValueError(f"{names} must broadcast, but have shapes {shapes}")
    return narrow(function(*map(widen, tensors)), tensors[0].dtype)
