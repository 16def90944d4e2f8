"""The logarithms of the regularized incomplete gamma functions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.broadcasting import may_broadcast
from tfgrads._core.tensors.precision import in_double
from tfgrads._numerics.special import gamma_log


@without_autograph
def log_igamma(a: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """log `tf.math.igamma(a, x)`: the log CDF at x of a gamma distribution with shape a and rate 1.

    Value and derivatives are accurate where `igamma` underflows and where it rounds to 1. They are
    NaN unless 0 < a < ∞ and x ≥ 0.
    """
    with tf.name_scope(name or "log_igamma"):
        return _log_tail(gamma_log.log_lower, a, x)


@without_autograph
def log_igammac(a: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """log `tf.math.igammac(a, x)`: the log survival function, as accurate as `log_igamma`."""
    with tf.name_scope(name or "log_igammac"):
        return _log_tail(gamma_log.log_upper, a, x)


def _log_tail(function: Callable[..., tf.Tensor], a: Any, x: Any) -> tf.Tensor:
    a, x = float_tensors(a=a, x=x)
    if not may_broadcast(a.shape, x.shape):
        raise ValueError(f"a and x must broadcast, but have shapes {a.shape} and {x.shape}")
    return tf.cast(function(in_double(a), in_double(x)), x.dtype)
