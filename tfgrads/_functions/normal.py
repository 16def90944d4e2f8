"""The standard normal distribution function, its logarithm and its inverse."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._core.arguments import float_tensors, without_autograph
from tfgrads._core.precision import narrow, widen
from tfgrads._functions.guarded import sqrt_with_finite_grads
from tfgrads._numerics import normal
from tfgrads._numerics.univariate import select


@without_autograph
def ndtr(x: Any, name: str | None = None) -> tf.Tensor:
    """The standard normal distribution function Φ(x), accurate far into the left tail."""
    with tf.name_scope(name or "ndtr"):
        [x] = float_tensors(x=x)
        return narrow(normal.ndtr(widen(x)), x.dtype)


@without_autograph
def log_ndtr(x: Any, name: str | None = None) -> tf.Tensor:
    """log Φ(x), accurate in value and derivatives where Φ underflows and where it rounds to 1."""
    with tf.name_scope(name or "log_ndtr"):
        [x] = float_tensors(x=x)
        return narrow(normal.log_ndtr(widen(x)), x.dtype)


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
        steep_zero = sqrt_with_finite_grads(select(at_end, p - tf.cast(at_one, p.dtype), 0.0))
        infinity = select(at_one, tf.constant(math.inf, p.dtype), -math.inf)
        inside = narrow(normal.ndtri(widen(select(~at_end, p, 0.5))), p.dtype)
        return tf.where(at_end, infinity + steep_zero, inside)
