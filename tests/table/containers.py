"""Ragged tensors, and the lists behind a traced `tf.TensorArray`."""

import numpy as np
import tensorflow as tf

from tests.support.growth import indices, matrix, normal
from tests.support.row import Row, uniform
from tests.table.images import NO_XLA, traced

_ops = tf.raw_ops
VALUES = uniform(5, 2)


def in_rows(values, splits=(0, 3, 3, 5)):
    return tf.RaggedTensor.from_row_splits(values, np.array(splits), validate=False)


def gathered_rows(values, rows):
    return tf.gather(in_rows(values), tf.reshape(rows, [-1])).values


def padded(values, default):
    return tf.gather(in_rows(values).to_tensor(default, shape=[None, 2, None]), [2, 0, 1, 2])


def growing_ragged(count):
    n, width = matrix(count)
    splits, x = np.arange(0, n + 1, 3), normal(n - n % 3, width)
    picks = indices(n // 3, below=n // 3)
    yield Row("RaggedGather", lambda x: tf.gather(in_rows(x, splits), picks).values, [x])
    yield Row("RaggedTensorToTensor", lambda x: in_rows(x, splits).to_tensor(), [x])


def as_list(x):
    return _ops.TensorListFromTensor(tensor=x, element_shape=tf.shape(x)[1:])


def stacked(elements, like):
    shape = tf.shape(like)[1:]
    return _ops.TensorListStack(
        input_handle=elements, element_shape=shape, element_dtype=like.dtype
    )


def gathered_elements(x, places):
    return _ops.TensorListGather(
        input_handle=as_list(x),
        indices=places,
        element_shape=tf.shape(x)[1:],
        element_dtype=x.dtype,
    )


def overwritten(x, places):
    into = {"input_handle": as_list(x), "tensor": x * x, "indices": places}
    return stacked(_ops.TensorListScatterIntoExistingList(**into), x)


def scattered(x, places):
    new = {"tensor": x, "indices": places, "element_shape": tf.shape(x)[1:]}
    lists = _ops.TensorListScatter(**new), _ops.TensorListScatterV2(**new, num_elements=-1)
    return [stacked(elements, x) for elements in lists]


def growing_lists(count):
    n, width = matrix(count)
    x, order = [normal(n, width)], [np.random.default_rng(0).permutation(n).astype(np.int32)]
    yield Row("TensorListGather", gathered_elements, x, integers=order)
    yield Row("TensorListScatterIntoExistingList", overwritten, x, integers=order)


ON_LISTS = {
    "integers": [[1, 0, 1, 2, 1]],
    "skip": NO_XLA | {"forward": "forward mode cannot make a tangent for a list"},
}
ROWS = [
    Row(
        "RaggedGather",
        gathered_rows,
        [VALUES],
        integers=[[2, 0, 2, 1]],
        skip=NO_XLA,
        grow=growing_ragged,
    ),
    Row("RaggedTensorToTensor", padded, [VALUES, uniform(2)], skip=NO_XLA),
    Row("TensorListGather", traced(gathered_elements), [VALUES], grow=growing_lists, **ON_LISTS),
    Row("TensorListScatterIntoExistingList", traced(overwritten), [VALUES], **ON_LISTS),
    Row(("TensorListScatter", "TensorListScatterV2"), traced(scattered), [VALUES], **ON_LISTS),
]
