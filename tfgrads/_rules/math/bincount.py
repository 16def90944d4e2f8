"""Weighted counts. Each weight gets the gradient of the bin that it went to."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._numerics.reductions.groups import Segments, with_zero_row


@formula("Bincount")
def flat(values: tf.Tensor, _: tf.Tensor, weights: tf.Tensor) -> Partials:
    """Stock has no rule; the weights get a gradient."""
    return dense(values, _, weights, binary_output=False)


@formula("DenseBincount")
def dense(values: tf.Tensor, _: tf.Tensor, weights: tf.Tensor, *, binary_output: bool) -> Partials:
    """Stock has no rule; the weights get a gradient."""

    def rows(g: tf.Tensor) -> tf.Tensor:
        size, row_count = tf.size(values, tf.int64), tf.reduce_prod(tf.shape(g, tf.int64)[:-1])
        return tf.range(size) // tf.maximum(size // tf.maximum(row_count, 1), 1)

    return None, None, None if binary_output else _in_weights(rows, values, weights)


@formula("SparseBincount")
def sparse(*inputs: tf.Tensor, binary_output: bool) -> Partials:
    """Stock has no rule; the weights get a gradient."""
    indices, values, dense_shape, _, weights = inputs
    rows = lambda _: indices[:, 0] * tf.cast(tf.size(dense_shape) > 1, tf.int64)
    return None, None, None, None, None if binary_output else _in_weights(rows, values, weights)


@formula("RaggedBincount")
def ragged(*inputs: tf.Tensor, binary_output: bool) -> Partials:
    """Stock has no rule; the weights get a gradient."""
    splits, values, _, weights = inputs
    ends, places = tf.reshape(splits[1:], [-1]), tf.range(tf.size(values, tf.int64))
    rows = lambda _: tf.searchsorted(ends, places, "right", tf.int64)
    return None, None, None, None if binary_output else _in_weights(rows, values, weights)


def _in_weights(
    rows: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor, weights: tf.Tensor
) -> Partial:
    """`rows(g)` gives the row of the output in which each value is counted."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        width, bins = tf.shape(g, tf.int64)[-1], tf.cast(tf.reshape(values, [-1]), tf.int64)
        cells = tf.where((bins >= 0) & (bins < width), rows(g) * width + bins, -1)
        # Empty weights stand for a weight of 1 everywhere.
        cells = tf.reshape(cells[: tf.size(weights)], tf.shape(weights))
        return Segments(cells, tf.size(g, tf.int64)).spread(with_zero_row(tf.reshape(g, [-1])))

    return partial
