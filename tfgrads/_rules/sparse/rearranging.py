"""Ops that only move stored values, and their backward kernels."""

import functools
import itertools

import tensorflow as tf

from tfgrads._core.ops import ALL, describe
from tfgrads._core.rules.declare import Partial, Partials, formula, shared
from tfgrads._core.tensors.dimensions import dimensions, reshape, shaped_like
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.array.indexing import take
from tfgrads._rules.sparse.entries import add_at, cells, count, numbers, size

_ops = tf.raw_ops


@formula("SparseSplit", moves=slice(2, 3))
def split(
    axis: tf.Tensor, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, *, num_split: int
) -> Partials:
    """Stock has no rule."""

    def partial(*upstream: tf.Tensor) -> tf.Tensor:
        _, sources, _ = _ops.SparseSplit(
            split_dim=axis,
            indices=indices,
            values=numbers(values),
            shape=shape,
            num_split=num_split,
        )
        g = tf.concat(upstream[num_split : 2 * num_split], 0)
        return add_at(tf.concat(sources, 0), g, count(values))

    return None, None, partial


@formula("SparseConcat", moves=ALL)
def concatenate(*inputs: tf.Tensor, N: int, concat_dim: int) -> Partials:
    """Stock has no gradient."""
    indices, values, shapes = inputs[:N], inputs[N : 2 * N], inputs[2 * N :]
    counts = [count(x) for x in values]
    starts = list(itertools.accumulate(counts, initial=0))

    @shared
    def parts(_: tf.Tensor, g: tf.Tensor, __: tf.Tensor) -> list[tf.Tensor]:
        numbered = list(map(numbers, values, starts))
        _, sources, _ = _ops.SparseConcat(
            indices=indices, values=numbered, shapes=shapes, concat_dim=concat_dim
        )
        return tf.split(add_at(sources, g, starts[-1]), counts)

    return [*[None] * N, *(lambda *g, i=i: parts(*g)[i] for i in range(N))]


@formula("SparseSliceGrad")
def slice_backward(
    grads: tf.Tensor, indices: tf.Tensor, start: tf.Tensor, sliced: tf.Tensor
) -> Partial:
    """Stock has no rule, so a slice has no second derivative and no forward mode."""
    places = _ops.SparseSliceGrad(
        backprop_val_grad=numbers(grads, 1),
        input_indices=indices,
        input_start=start,
        output_indices=sliced,
    )
    return lambda g: add_at(places - 1, g, count(grads))


@formula("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_backward(places: tf.Tensor, grads: tf.Tensor) -> Partials:
    """Stock has no rule, so filled rows have no second derivative and no forward mode."""

    def partial(by_values: tf.Tensor, by_default: tf.Tensor) -> tf.Tensor:
        is_stored = add_at(places, tf.ones_like(places), count(grads)) > 0
        return tf.where(is_stored, add_at(places, by_values, count(grads)), by_default)

    return None, partial


@formula("SparseToDense", moves=slice(2, 4))
def to_dense(
    indices: tf.Tensor, shape: tf.Tensor, values: tf.Tensor, *, validate_indices: bool
) -> Partials:
    """No cancellation in the default value; a shared value, flat indices and repeated ones."""
    rows = indices if indices.shape.rank == 2 else tf.reshape(indices, [-1, size(shape)])

    @functools.cache
    def sources() -> tf.Tensor:
        """The number of the entry that each cell holds; −1 for the default value."""
        return _ops.SparseToDense(
            sparse_indices=rows,
            output_shape=shape,
            sparse_values=tf.range(count(rows)),
            default_value=-1,
            validate_indices=False,
        )

    def by_values(g: tf.Tensor) -> tf.Tensor:
        found = tf.gather_nd(g, rows)
        if not validate_indices:  # Of a repeated index, only one value is left.
            is_left = tf.equal(tf.gather_nd(sources(), rows), tf.range(count(rows)))
            found = keep_where(is_left, found)
        if values.shape.rank == 1:
            return shaped_like(found, values)
        # A scalar is shared by all the entries.
        places = tf.range(count(rows)) * tf.rank(values)
        return reshape(add_at(places, found, size(values)), dimensions(values))

    def by_default(g: tf.Tensor) -> tf.Tensor:
        return narrow(tf.reduce_sum(keep_where(sources() < 0, widen(g))), g.dtype)

    return None, None, by_values, by_default


@formula("DenseCountSparseOutput", "SparseCountSparseOutput", "RaggedCountSparseOutput")
def weighted_count(
    *inputs: tf.Tensor, outs: list[tf.Tensor], op_type: str, binary_output: bool
) -> Partials:
    """Stock has no rule; the weights get a gradient."""
    *others, weights = inputs
    indices, _, shape = outs
    bins = tf.cast(tf.reshape(others[min(len(others) - 1, 1)], [-1]), tf.int64)

    def rows() -> tf.Tensor:
        if op_type.startswith("Sparse"):
            return others[0][:, 0]
        if op_type.startswith("Ragged"):
            return tf.searchsorted(others[0][1:], numbers(bins), "right", tf.int64)
        return numbers(bins) // tf.maximum(tf.shape(others[0], tf.int64)[-1], 1)

    def partial(_: tf.Tensor, g: tf.Tensor, __: tf.Tensor) -> tf.Tensor:
        wanted = rows() * shape[-1] * tf.cast(tf.size(shape) > 1, tf.int64) + bins
        places = tf.searchsorted(cells(indices, shape), wanted)
        places = keep_where(bins < shape[-1], places, -1) + 1
        found = take(tf.concat([tf.zeros([1], g.dtype), g], 0), places)
        # Empty weights stand for a weight of 1 everywhere.
        return reshape(found[: size(weights)], dimensions(weights))

    return [*[None] * len(others), None if binary_output else partial]


describe("SparseReorder", "SparseSlice", moves=slice(1, 2))
describe("SparseFillEmptyRows", moves=slice(1, 4, 2))
