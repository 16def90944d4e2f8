"""Isotonic regression, which near any input averages fixed runs (Blondel et al., 2020)."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import widen


@formula("IsotonicRegression")
def isotonic_regression(*, outs: list[tf.Tensor], T: tf.DType) -> Partial:
    """Works for any rank and with unknown shapes, with no op per row."""
    segments = outs[1]

    def run_means(g: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        count, length = tf.size(segments), tf.maximum(tf.shape(segments)[-1], 1)
        starts = tf.range(0, count, length)[:, None]
        runs = tf.reshape(tf.reshape(segments, [-1, length]) + starts, [-1])
        means = tf.math.unsorted_segment_mean(tf.reshape(widen(g), [-1]), runs, count)
        spread = tf.reshape(tf.gather(means, runs), tf.shape(segments))
        return shaped_like(tf.cast(spread, T), segments)

    return run_means
