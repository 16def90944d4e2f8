"""Elementary functions, each with a gradient that stays useful at its edge or in its tails."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import over, times
from tfgrads._core.rules.declare import Partial
from tfgrads._core.tensors.broadcasting import may_broadcast
from tfgrads._core.tensors.precision import largest, narrow, widen
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where
from tfgrads._numerics.special import logistic
from tfgrads._numerics.special.quadratic import shrunk


@without_autograph
def sqrt_with_finite_grads(x: Any, name: str | None = None) -> tf.Tensor:
    """`tf.sqrt(x)`, whose slope at 0 is the square root of the dtype's largest number.

    At 0 the product with a finite upstream gradient saturates at the largest number, and higher
    derivatives are 0.
    """
    with tf.name_scope(name or "sqrt_with_finite_grads"):
        return _sqrt(*float_tensors(x=x))


@without_autograph
def clip_by_value_preserve_gradient(
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> tf.Tensor:
    """`tf.clip_by_value`, with slope 1 in `t` everywhere and no gradient for the bounds."""
    with tf.name_scope(name or "clip_by_value_preserve_gradient"):
        t, low, high = float_tensors(
            t=t, clip_value_min=clip_value_min, clip_value_max=clip_value_max
        )
        return _clip(t, tf.stop_gradient(low), tf.stop_gradient(high))


@without_autograph
def log1psquare(x: Any, name: str | None = None) -> tf.Tensor:
    """log(1 + x²), accurate in value and gradient for tiny and for huge x."""
    return applied(name or "log1psquare", _log1psquare, x=x)


@without_autograph
def sigmoid(x: Any, name: str | None = None) -> tf.Tensor:
    """1 / (1 + exp(−x)), whose derivatives stay accurate after the value has rounded to 1."""
    return applied(name or "sigmoid", functools.partial(logistic.sigmoid, 0), x=x)


@without_autograph
def tanh(x: Any, name: str | None = None) -> tf.Tensor:
    """The hyperbolic tangent, whose derivatives stay accurate after the value has rounded to ±1."""
    return applied(name or "tanh", functools.partial(logistic.tanh, 0), x=x)


def applied(scope: str, function: Callable[..., tf.Tensor], **arguments: Any) -> tf.Tensor:
    """An elementwise function of a user's arguments, computed in float32 at least."""
    with tf.name_scope(scope):
        tensors = float_tensors(**arguments)
        if not may_broadcast(*(x.shape for x in tensors)):
            names, shapes = ", ".join(arguments), ", ".join(str(x.shape) for x in tensors)
            raise ValueError(f"{names} must broadcast, but have shapes {shapes}")
        return narrow(function(*map(widen, tensors)), tensors[0].dtype)


def _sqrt_value(x: tf.Tensor) -> tf.Tensor:
    at_zero = tf.equal(x, 0)
    return tf.where(at_zero, _slope_at_zero(x) * keep_where(at_zero, x), _root_or_one(x))


def _sqrt_partial(x: tf.Tensor) -> Partial:
    def partial(g: tf.Tensor) -> tf.Tensor:
        at_zero, limit = tf.equal(x, 0), largest(x.dtype)
        steep = _slope_at_zero(x) * keep_where(at_zero, g)
        overflowed = tf.math.is_inf(steep) & tf.math.is_finite(g)
        saturated = tf.where(overflowed, tf.stop_gradient(tf.sign(g)) * limit, steep)
        return tf.where(at_zero, saturated, over(g, 2 * _root_or_one(x)))

    return partial


def _slope_at_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.constant(math.sqrt(largest(x.dtype)), x.dtype)


def _root_or_one(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(replace_where(tf.equal(x, 0), x, 1))


def _clip_value(t: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    # The last term is an exact 0 with slope 1, so these ops have the right slope even without the
    # rule.
    finite = finite_part(t)
    return tf.stop_gradient(tf.clip_by_value(t, low, high)) - (tf.stop_gradient(finite) - finite)


def _log1psquare_value(x: tf.Tensor) -> tf.Tensor:
    huge = tf.abs(x) > 1e10  # Past this, 1 + x² rounds to x² in every dtype.
    magnitude = keep_where(huge, tf.abs(x), 1)
    return 2 * tf.math.log(magnitude) + tf.math.log1p(tf.square(replace_where(huge, x)))


def _log1psquare_partial(x: tf.Tensor) -> Partial:
    u, r = shrunk(x)
    return lambda g: times(2 * u / (r * r + u * u) * r, g)


_sqrt = elementwise_primitive(_sqrt_value, _sqrt_partial)
_clip = elementwise_primitive(_clip_value, lambda t, low, high: (lambda g: g, None, None))
_log1psquare = elementwise_primitive(_log1psquare_value, _log1psquare_partial)
