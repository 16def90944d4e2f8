"""The logarithm of a weighted sum of exponentials, whose weights may be zero."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import over, times
from tfgrads._core.rules.declare import Partials
from tfgrads._core.tensors.broadcasting import may_broadcast
from tfgrads._core.tensors.precision import largest, narrow, widen
from tfgrads._core.tensors.selection import keep_where, replace_where


@without_autograph
def logsumexp(
    x: Any, weights: Any = None, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> tf.Tensor:
    """log Σ weights · exp(x), with derivatives that are right to any order at weights of zero.

    `x` and `weights` broadcast. A term whose weight is 0 adds nothing, whatever its `x`. Weights
    may be negative; the result is NaN where the sum is.
    """
    with tf.name_scope(name or "logsumexp"):
        [x, w] = float_tensors(x=x, weights=1.0 if weights is None else weights)
        if not may_broadcast(x.shape, w.shape):
            raise ValueError(f"x has shape {x.shape}, and weights {w.shape}: they must broadcast")
        dtype, x, w = x.dtype, widen(x), widen(w)
        shift = _largest_term(tf.stop_gradient(x), tf.stop_gradient(w), axis)
        total = tf.reduce_sum(_term(w, x - shift), axis, keepdims)
        return narrow(_log(total) + (shift if keepdims else tf.reduce_sum(shift, axis)), dtype)


def _largest_term(x: tf.Tensor, w: tf.Tensor, axis: Any) -> tf.Tensor:
    """Its logarithm, or 0 if there is none. Dividing by it brings the sum near 1."""
    is_absent, lowest = tf.equal(w, 0), -largest(x.dtype)
    logarithms = x + tf.math.log(replace_where(is_absent, tf.abs(w), 1))
    top = tf.reduce_max(replace_where(is_absent, logarithms, lowest), axis, keepdims=True)
    is_present = tf.reduce_any(~is_absent & tf.math.is_finite(x), axis, keepdims=True)
    return keep_where(is_present & tf.math.is_finite(top), top)


def _term_value(w: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    is_safe = tf.not_equal(w, 0) | (z < math.log(largest(z.dtype)) - 1)
    return w * tf.exp(keep_where(is_safe, z))


def _term_partials(w: tf.Tensor, z: tf.Tensor) -> Partials:
    return (lambda g: times(_term(tf.ones_like(w), z), g)), (lambda g: times(_term(w, z), g))


_term = elementwise_primitive(_term_value, _term_partials)
_log = elementwise_primitive(tf.math.log, lambda total: lambda g: over(g, total))
