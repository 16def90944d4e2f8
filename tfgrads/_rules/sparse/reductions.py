"""Sums, maxima and the softmax. Entries that are not stored take no part in them."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, formula
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.array.indexing import take
from tfgrads._rules.sparse.entries import add_at, cells, count, numbers, size


@formula("SparseReduceSum")
def dense_sum(indices: tf.Tensor, _: None, shape: tf.Tensor, axes: tf.Tensor) -> Partials:
    """No division by an axis of size 0."""
    return None, lambda g: take(g, _groups(indices, shape, axes))


@formula("SparseReduceSumSparse")
def sparse_sum(
    indices: tf.Tensor, _: None, shape: tf.Tensor, axes: tf.Tensor, outs: list[tf.Tensor]
) -> Partials:
    """Stock has no rule."""
    return None, lambda _, g, __: take(g, _stored_groups(indices, shape, axes, outs))


@formula("SparseReduceMax")
def dense_maximum(
    indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor, out: tf.Tensor
) -> Partials:
    """Stock has no rule. Ties share the gradient."""
    return None, lambda g: _shared_by_ties(values, out, g, _groups(indices, shape, axes))


@formula("SparseReduceMaxSparse")
def sparse_maximum(
    indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor, outs: list[tf.Tensor]
) -> Partials:
    """Stock has no rule. Ties share the gradient."""
    groups = _stored_groups(indices, shape, axes, outs)
    return None, lambda _, g, __: _shared_by_ties(values, outs[1], g, groups)


@formula("SparseSoftmax", widened=True)
def softmax(indices: tf.Tensor, _: None, shape: tf.Tensor, out: tf.Tensor) -> Partials:
    """Higher orders and forward mode; saturated rows; unordered entries; no dense row sums."""
    # The kernel gives its values in row-major order, whatever order they came in.
    ordered, sources = tf.raw_ops.SparseReorder(
        input_indices=indices, input_values=numbers(indices), input_shape=shape
    )
    rows, length = cells(ordered[:, :-1], shape[:-1]), count(out)
    rows = tf.cumsum(tf.cast(rows > tf.concat([rows[:1], rows[:-1]], 0), tf.int32))

    def centered(g: tf.Tensor) -> tf.Tensor:
        return g - take(add_at(rows, times(out, g), length), rows)

    # Centring twice restores the digits that cancel where one entry has nearly all the weight.
    in_order = lambda g: times(out, centered(centered(g)))
    return None, lambda g: shaped_like(add_at(sources, in_order(g), length), out)


def _groups(indices: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    """Each entry's place in the flattened dense result."""
    rank = size(shape)
    is_kept = tf.reduce_all(tf.not_equal(tf.reshape(axes % rank, [-1, 1]), tf.range(rank)), 0)
    return cells(indices, keep_where(is_kept, shape, 1))


def _stored_groups(
    indices: tf.Tensor, shape: tf.Tensor, axes: tf.Tensor, outs: list[tf.Tensor]
) -> tf.Tensor:
    """Each entry's place among the values of the sparse result, which are in order."""
    return tf.searchsorted(cells(outs[0], outs[2]), _groups(indices, shape, axes))


def _shared_by_ties(
    values: tf.Tensor, maxima: tf.Tensor, g: tf.Tensor, groups: tf.Tensor
) -> tf.Tensor:
    is_chosen = tf.equal(values, take(maxima, groups))
    ties = take(add_at(groups, tf.cast(is_chosen, tf.int32), size(g)), groups)
    return keep_where(is_chosen, take(g, groups)) / tf.cast(tf.maximum(ties, 1), g.dtype)
