"""Sparse tensors, as functions of their stored values."""

import numpy as np
import tensorflow as tf

from tests.support.row import Row, uniform
from tests.table.images import NO_XLA, traced

_ops, sparse = tf.raw_ops, tf.sparse
SHAPE = [4, 3]
FIRST, SECOND = [[0, 0], [0, 2], [1, 1], [3, 0], [3, 1]], [[0, 0], [1, 0], [3, 1]]
X, Y = uniform(5, low=-1, high=1), uniform(3, low=-1, high=1)


def first(values):
    return tf.SparseTensor(FIRST, values, SHAPE)


def second(values):
    return tf.SparseTensor(SECOND, values, SHAPE)


def row(op, f, args=(X,), corner=True, **options):
    return Row(op, f, args, skip=NO_XLA, corner=corner, **options)


def growing(op, f, dense=False):
    """For an `f` of a square matrix with a tenth of its entries stored, and maybe of a vector."""

    def rows(count):
        side = int(np.sqrt(10 * count))
        places = np.sort(np.random.default_rng(0).choice(side * side, count, replace=False))
        indices = tf.constant(np.stack(np.divmod(places, side), 1))
        shape = tf.constant([side, side], tf.int64)
        of_values = lambda x, *rest: f(tf.SparseTensor(indices, x, shape), *rest)
        return [Row(op, of_values, [uniform(count), uniform(side)][: 1 + dense])]

    return rows


def sliced_and_filled(x, default):
    filled, _ = sparse.fill_empty_rows(sparse.slice(first(x), [0, 1], [4, 2]), default)
    return filled.values


def split_and_joined(x, y):
    left, right = sparse.split(first(x), 2, 1)
    return sparse.concat(1, [right, second(y), left]).values


def reductions(x):
    return [
        reduce(first(x), axis, output_is_sparse=is_sparse)
        for reduce, axis in ((sparse.reduce_sum, 0), (sparse.reduce_max, -1))
        for is_sparse in (False, True)
    ]


def backward_kernels(x, y):
    indices, places = first(x).indices, tf.constant([0, 3, 1], tf.int64)
    slicing = {"input_indices": indices, "input_start": [0, 0], "output_indices": indices[:3]}
    return (
        _ops.SparseAddGrad(
            backprop_val_grad=x, a_indices=indices[:2], b_indices=indices[1:], sum_indices=indices
        ),
        _ops.SparseSliceGrad(backprop_val_grad=y, **slicing),
        _ops.SparseFillEmptyRowsGrad(reverse_index_map=places, grad_values=x),
        _ops.RaggedFillEmptyRowsGrad(reverse_index_map=places, grad_values=x),
    )


def withheld_arithmetic(x, y):
    pair = first(x), second(y)
    plus = _ops.SparseDenseCwiseAdd(sp_indices=FIRST, sp_values=x, sp_shape=SHAPE, dense=y)
    return sparse.maximum(*pair).values, sparse.minimum(*pair).values, plus


def weighted_counts(x):
    bins = tf.constant([2, 2, 0, 9, 1], tf.int64)
    in_rows = lambda values: tf.RaggedTensor.from_row_splits(values, [0, 3, 3, 5], validate=False)
    return [
        sparse.bincount(layout(bins), layout(x), axis=-1, maxlength=4).values
        for layout in (lambda v: tf.reshape(v, [1, 5]), first, in_rows)
    ]


ROWS = [
    row(
        "SparseAdd",
        lambda x, y: sparse.add(first(x), second(y)).values,
        [X, Y],
        corner=False,
        grow=growing("SparseAdd", lambda s: sparse.add(s, s).values),
    ),
    row(("SparseSlice", "SparseFillEmptyRows"), sliced_and_filled, [X, 0.4], corner=False),
    row(("SparseSplit", "SparseConcat"), split_and_joined, [X, Y], corner=False),
    row(
        ("SparseReduceSum", "SparseReduceSumSparse", "SparseReduceMax", "SparseReduceMaxSparse"),
        reductions,
        grow=growing("SparseReduceSum", lambda s: sparse.reduce_sum(s, 1)),
    ),
    row(
        "SparseSoftmax",
        lambda x: sparse.softmax(first(x)).values,
        corner=False,
        grow=growing("SparseSoftmax", lambda s: sparse.softmax(s).values),
    ),
    Row(
        "SparseToDense",
        lambda x, default: sparse.to_dense(first(x), default),
        [X, 0.4],
        grow=growing("SparseToDense", sparse.to_dense),
    ),
    row(
        ("SparseDenseCwiseMul", "SparseDenseCwiseDiv"),
        lambda x, y: ((first(x) * y).values, (first(x) / y[0]).values),
        [X, uniform(3)],
        grow=lambda count: [
            *growing("SparseDenseCwiseMul", lambda s, y: (s * y).values, dense=True)(count),
            *growing("SparseDenseCwiseDiv", lambda s, y: (s / y).values, dense=True)(count),
        ],
    ),
    row(
        ("SparseReorder", "SparseTensorDenseAdd", "SparseTensorDenseMatMul"),
        lambda x, y: (
            sparse.transpose(first(x)).values,
            sparse.add(first(x), y),
            sparse.sparse_dense_matmul(first(x), y, adjoint_a=True),
        ),
        [X, uniform(*SHAPE)],
    ),
    row(
        ("SparseAddGrad", "SparseSliceGrad", "SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad"),
        traced(backward_kernels),
        [X, Y],
    ),
    row(
        ("SparseSparseMaximum", "SparseSparseMinimum", "SparseDenseCwiseAdd"),
        withheld_arithmetic,
        [X, Y],
    ),
    row(
        ("DenseCountSparseOutput", "SparseCountSparseOutput", "RaggedCountSparseOutput"),
        weighted_counts,
    ),
]
