"""Gathering values, and adding them back where they came from. Half sums run in float32."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import HIGHEST_RANK, repeated
from tfgrads._core.tensors import dimensions as dims
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import as_index
from tfgrads._internals import op_definition

_ops = tf.raw_ops
Policy = dict[str, Any]
_MOST_INSPECTED = 1024


def add_along_axis(
    g: tf.Tensor,
    indices: tf.Tensor,
    shape: dims.Dimensions,
    axis: dims.Size,
    batch_dims: dims.Size = 0,
) -> tf.Tensor:
    """The transpose of `tf.gather` from a tensor of this shape. Neither axis may be negative."""
    batch, outer, length, inner, count = (
        dims.product(dims.between(shape, 0, batch_dims)),
        dims.product(dims.between(shape, batch_dims, axis)),
        dims.product(dims.between(shape, axis, axis + 1)),
        dims.product(dims.between(shape, axis + 1, None)),
        dims.product(dims.between(dims.dimensions(indices), batch_dims, None)),
    )
    rows = dims.reshape(as_index(indices), [batch, count])
    if not dims.is_one(batch):
        rows += dims.reshape(tf.range(batch, dtype=rows.dtype), [batch, 1]) * tf.cast(
            length, rows.dtype
        )
    terms = dims.swap_middle_axes(widen(g), [batch, outer, count, inner])
    sums = _ops.UnsortedSegmentSum(data=terms, segment_ids=rows, num_segments=batch * length)
    if not dims.is_one(outer):
        sums = dims.swap_middle_axes(sums, [batch, length, outer, inner])
    return narrow(dims.reshape(sums, shape), g.dtype)


def add_at(g: tf.Tensor, indices: tf.Tensor, shape: dims.Dimensions, policy: Policy) -> tf.Tensor:
    """The transpose of `tf.gather_nd` from a tensor of this shape."""
    sizes = dims.dimensions(indices)
    count, depth = dims.product(sizes[:-1]), sizes[-1]
    indices, target = dims.reshape(as_index(indices), [count, depth]), shape
    if not dims.are_known(depth) or depth == 0:  # The kernel needs an axis to index: lend it one.
        lent = 1 - tf.minimum(depth, 1)
        indices = tf.pad(indices, [[0, 0], [lent, 0]])
        target = dims.joined(dims.ones(lent), shape)
    terms = dims.reshape(widen(g), dims.joined([count], dims.between(shape, depth, None)))
    target = tf.cast(tf.convert_to_tensor(target), indices.dtype)
    sums = _ops.ScatterNd(indices=indices, updates=terms, shape=target, **policy)
    return narrow(dims.reshape(sums, shape), g.dtype)


def are_plainly_distinct(indices: tf.Tensor, depth: dims.Size) -> bool:
    """Whether there are few indices of this depth, which are known now and hold no duplicate."""
    values = tf.get_static_value(indices)
    if values is None or not dims.are_known(depth) or not 0 < values.size <= _MOST_INSPECTED:
        return False
    rows = values.reshape(-1, depth).tolist()
    return len(set(map(tuple, rows))) == len(rows)


def keep_rows(keep: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """x, with zeros where `keep` is false. It has x's shape, or an element for each row."""
    return _ops.Select(condition=keep, x=x, y=tf.zeros_like(x))


def index_policy(op: tf.Operation) -> Policy:
    """The op's `bad_indices_policy` as a keyword, if it has one that is not the default."""
    policy = _has_index_policy(op.type) and tf.compat.as_str(op.get_attr("bad_indices_policy"))
    return {"bad_indices_policy": policy} if policy else {}


@functools.cache
def _has_index_policy(name: str) -> bool:
    return any(attr.name == "bad_indices_policy" for attr in op_definition(name).attr)


def take(x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """The elements at these places of the flattened x."""
    return _ops.GatherV2(params=tf.reshape(x, [-1]), indices=places, axis=0)


def with_row_index(indices: Any, count: dims.Size) -> tf.Tensor | None:
    """The indices of all rows, each led by its row's. None if the kernels cannot take them."""
    is_shallow = indices.shape[-1] in range(HIGHEST_RANK + 1)
    if not (is_shallow and indices.dtype in (tf.int32, tf.int64)):
        return None
    values = repeated(indices, count)
    rows = dims.align_with(tf.cast(tf.range(count), values.dtype), values)
    return tf.concat([tf.broadcast_to(rows, [*dims.dimensions(values)[:-1], 1]), values], -1)
