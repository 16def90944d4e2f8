"""Weighted counts. Each weight gets the gradient of the bin that it went to."""

import tensorflow as tf

from tfgrads._core.declare import rule
from tfgrads._core.sparse import densify
from tfgrads._numerics.groups import Segments, with_zero_row

Gradients = tuple[tf.Tensor | None, ...]


@rule("Bincount", "DenseBincount")
def dense(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Stock has no rule; the weights get a gradient."""
    values, g = op.inputs[0], densify(g)
    size, row_count = tf.size(values, tf.int64), tf.reduce_prod(tf.shape(g, tf.int64)[:-1])
    rows = tf.range(size) // tf.maximum(size // tf.maximum(row_count, 1), 1)
    return _in_weights(op, g, rows, values)


@rule("SparseBincount")
def sparse(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Stock has no rule; the weights get a gradient."""
    indices, values, dense_shape = op.inputs[:3]
    rows = indices[:, 0] * tf.cast(tf.size(dense_shape) > 1, tf.int64)
    return _in_weights(op, densify(g), rows, values)


@rule("RaggedBincount")
def ragged(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Stock has no rule; the weights get a gradient."""
    splits, values = op.inputs[:2]
    places = tf.range(tf.size(values, tf.int64))
    rows = tf.searchsorted(tf.reshape(splits[1:], [-1]), places, "right", tf.int64)
    return _in_weights(op, densify(g), rows, values)


def _in_weights(op: tf.Operation, g: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> Gradients:
    *others, weights = op.inputs
    if op.type != "Bincount" and op.get_attr("binary_output"):
        return (None,) * len(op.inputs)
    width, bins = tf.shape(g, tf.int64)[-1], tf.cast(tf.reshape(values, [-1]), tf.int64)
    cells = tf.where((bins >= 0) & (bins < width), rows * width + bins, -1)
    # Empty weights stand for a weight of 1 everywhere.
    cells = tf.reshape(cells[: tf.size(weights)], tf.shape(weights))
    gradient = Segments(cells, tf.size(g, tf.int64)).spread(with_zero_row(tf.reshape(g, [-1])))
    return *[None] * len(others), gradient
