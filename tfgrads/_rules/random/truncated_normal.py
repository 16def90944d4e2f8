"""Truncated normal samples."""

from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.pathwise import pathwise
from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._core.tensors.precision import in_double
from tfgrads._numerics.special.truncated_normal import slopes


@formula("StatelessParameterizedTruncatedNormal")
def truncated_normal(shape: Any, seed: Any, *given: tf.Tensor, out: tf.Tensor) -> Partials:
    """Right in the mean and scale, far into the tails and on narrow intervals, to any order."""
    mean, stddev, low, high = map(in_double, given)
    # Rounding can leave a sample just outside its bounds. Linking it to the parameters again
    # keeps higher orders in float64, which the op's own output would round on the way.
    draw = tf.minimum(tf.maximum(in_double(out), low), high)
    sample = pathwise(slopes, draw, mean, stddev, low, high)

    def rounded(partial: Any, x: tf.Tensor) -> Partial:
        return lambda g: tf.cast(unbroadcast(partial(in_double(g)), x, [out]), g.dtype)

    return None, None, *map(rounded, slopes(sample, mean, stddev, low, high), given)
