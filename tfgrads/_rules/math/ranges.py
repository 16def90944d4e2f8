"""Evenly spaced values. Tapes keep none of their tensors, and the gradient's length is enough."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, formula


@formula("Range", widened=True)
def stepped(*, Tidx: tf.DType) -> Partials:
    """Stock has no gradient; `start` and `delta` get one."""
    if not Tidx.is_floating:
        return ()
    return tf.reduce_sum, None, lambda g: tf.reduce_sum(times(_places(g), g))


@formula("LinSpace", widened=True)
def interpolated() -> Partials:
    """Stock has no gradient; `start` and `stop` get one."""
    last = lambda g: tf.cast(tf.maximum(tf.size(g) - 1, 1), g.dtype)
    return (
        lambda g: tf.reduce_sum(times((last(g) - _places(g)) / last(g), g)),
        lambda g: tf.reduce_sum(times(_places(g) / last(g), g)),
    )


def _places(g: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.range(tf.size(g)), g.dtype)
