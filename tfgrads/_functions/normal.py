"""The standard normal distribution function, its logarithm and its inverse."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._functions.guarded import sqrt_with_finite_grads
from tfgrads._internals import unchecked
from tfgrads._numerics.special import normal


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
        steep_zero = sqrt_with_finite_grads(keep_where(at_end, p - tf.cast(at_one, p.dtype), 0.0))
        inside = narrow(normal.ndtri(widen(replace_where(at_end, p, 0.5))), p.dtype)
        return _with_ends(at_end, at_one, steep_zero, inside)


@unchecked()
def _with_ends(
    at_end: tf.Tensor, at_one: tf.Tensor, zero: tf.Tensor, inside: tf.Tensor
) -> tf.Tensor:
    """The infinite values, which take their slope from `zero`."""
    infinity = keep_where(at_one, tf.constant(math.inf, zero.dtype), -math.inf)
    return tf.where(at_end, infinity + zero, inside)
