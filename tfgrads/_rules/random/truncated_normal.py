"""Truncated normal samples."""

import tensorflow as tf

from tfgrads._core.declare import apply_partials, is_wanted, rule
from tfgrads._core.pathwise import pathwise
from tfgrads._numerics.truncated_normal import slopes

_SHAPE_AND_SEED = 2


@rule("StatelessParameterizedTruncatedNormal")
def truncated_normal(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
    """Right in the mean and scale, far into the tails and on narrow intervals, to any order."""
    mean, stddev, low, high = (tf.cast(x, tf.float64) for x in op.inputs[_SHAPE_AND_SEED:])
    # Rounding can leave a sample just outside its bounds. Linking it to the parameters again
    # keeps higher orders in float64, which the op's own output would round on the way.
    draw = tf.minimum(tf.maximum(tf.cast(op.outputs[0], tf.float64), low), high)
    sample = pathwise(slopes, draw, mean, stddev, low, high)
    _, *gradients = apply_partials(
        [None, *slopes(sample, mean, stddev, low, high)],
        [sample, mean, stddev, low, high],
        tf.cast(tf.convert_to_tensor(g), tf.float64),
        lambda index: is_wanted(op, _SHAPE_AND_SEED + index - 1),
    )
    return [None, None, *(x if x is None else tf.cast(x, g.dtype) for x in gradients)]
