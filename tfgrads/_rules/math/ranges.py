"""Evenly spaced values. Tapes keep none of their tensors, and the gradient's length is enough."""

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.declare import rule
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify

Gradients = tuple[tf.Tensor | None, ...]


@rule("Range")
def stepped(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Stock has no gradient; `start` and `delta` get one."""
    if not g.dtype.is_floating:
        return None, None, None
    wide = widen(densify(g))
    in_start, in_delta = tf.reduce_sum(wide), tf.reduce_sum(times(_places(wide), wide))
    return narrow(in_start, g.dtype), None, narrow(in_delta, g.dtype)


@rule("LinSpace")
def interpolated(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Stock has no gradient; `start` and `stop` get one."""
    wide = widen(densify(g))
    places, last = _places(wide), tf.cast(tf.maximum(tf.size(wide) - 1, 1), wide.dtype)
    slopes = (last - places) / last, places / last
    return *(narrow(tf.reduce_sum(times(slope, wide)), g.dtype) for slope in slopes), None


def _places(g: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.range(tf.size(g)), g.dtype)
