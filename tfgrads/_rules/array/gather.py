"""Gathers. A lookup of whole rows has a sparse gradient, and any other a dense one."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import (
    Dimensions,
    Size,
    are_known,
    between,
    dimensions,
    integers,
    is_one,
    joined,
    ones,
    product,
    rank,
    reshape,
)
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import as_index, densify, may_be_sparse, row_slices

_ops = tf.raw_ops


@rule("GatherV2")
def gather(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Any index dtype, axis and rank; half sums in float32; right in a v1 `cond` in a loop."""
    params, indices, axis = op.inputs
    axis, batch_dims = integers(axis), op.get_attr("batch_dims")
    if are_known(axis) and axis == 0:
        return [_lookup_gradient(g, indices, params), None, None]
    return [_dense_gradient(g, indices, params, axis % rank(params), batch_dims), None, None]


@rule("Gather")
def gather_rows(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works in forward mode; half sums in float32; right in a v1 `cond` in a loop."""
    params, indices = op.inputs
    return [_lookup_gradient(g, indices, params), None]


@rule("ResourceGather")
def gather_from_variable(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works in forward mode and with `batch_dims`; right in a v1 `cond` in a loop."""
    handle, indices = op.inputs
    batch_dims = op.get_attr("batch_dims")
    if batch_dims:
        return [_dense_gradient(g, indices, handle, batch_dims, batch_dims), None]
    return [_lookup_gradient(g, indices, handle), None]


@rule("GatherNd", "ResourceGatherNd")
def gather_nd(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Forward mode, ignored and empty indices, any index dtype; half sums in float32."""
    params, indices = op.inputs
    shape, policy = _source_shape(params), index_policy(op)
    known = _internals.static_shape(indices)
    if known is None or known[1:] != (1,) or not may_be_sparse(params):
        return [_scatter_sum(densify(g), as_index(indices), shape, policy), None]
    values, rows = densify(g), as_index(_ops.Squeeze(input=indices, axis=[1]))
    if policy.get("bad_indices_policy") == "IGNORE":
        inside = (rows >= 0) & (rows < tf.cast(shape[0], rows.dtype))
        values, rows = keep_rows(inside, values), keep_rows(inside, rows)
    return [row_slices(values, rows, shape), None]


def index_policy(op: tf.Operation) -> dict[str, Any]:
    """The op's `bad_indices_policy` as a keyword, if it has one that is not the default."""
    policy = _has_index_policy(op.type) and tf.compat.as_str(op.get_attr("bad_indices_policy"))
    return {"bad_indices_policy": policy} if policy else {}


def keep_rows(keep: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """x, with zeros where `keep` is false. It has x's shape, or an element for each row."""
    return _ops.Select(condition=keep, x=x, y=tf.zeros_like(x))


def add_along_axis(
    g: tf.Tensor, indices: tf.Tensor, shape: Dimensions, axis: Size, batch_dims: Size = 0
) -> tf.Tensor:
    """The transpose of `tf.gather` from a tensor of this shape. Neither axis may be negative."""
    batch, outer, length, inner, count = (
        product(between(shape, 0, batch_dims)),
        product(between(shape, batch_dims, axis)),
        product(between(shape, axis, axis + 1)),
        product(between(shape, axis + 1, None)),
        product(between(dimensions(indices), batch_dims, None)),
    )
    rows = reshape(as_index(indices), [batch, count])
    if not is_one(batch):
        rows += reshape(tf.range(batch, dtype=rows.dtype), [batch, 1]) * tf.cast(length, rows.dtype)
    terms = swap_middle_axes(g, [batch, outer, count, inner])
    sums = _ops.UnsortedSegmentSum(data=terms, segment_ids=rows, num_segments=batch * length)
    if not is_one(outer):
        sums = swap_middle_axes(sums, [batch, length, outer, inner])
    return reshape(sums, shape)


@functools.cache
def _has_index_policy(name: str) -> bool:
    return any(attr.name == "bad_indices_policy" for attr in _internals.op_definition(name).attr)


def swap_middle_axes(x: tf.Tensor, sizes: list[Size]) -> tf.Tensor:
    """Read x as a tensor of these four sizes, and exchange its second and third axes."""
    first, second, third, fourth = sizes
    if is_one(second):
        return reshape(x, [first, third, second, fourth])
    return _ops.Transpose(x=reshape(x, sizes), perm=[0, 2, 1, 3])


def _source_shape(params: tf.Tensor) -> Dimensions:
    if params.dtype != tf.resource:
        known = _internals.static_shape(params)
        if known is not None and None not in known:
            return list(known)
    elif tf.executing_eagerly():
        return _ops.VariableShape(input=params).numpy().tolist()
    with tf.device(params.device):  # A large table must not travel to have its shape read.
        is_variable = params.dtype == tf.resource
        return integers(_internals.variable_shape(params)) if is_variable else dimensions(params)


def _lookup_gradient(g: Gradient, indices: tf.Tensor, params: tf.Tensor) -> Gradient:
    shape, count = _source_shape(params), [product(dimensions(indices))]
    values = reshape(densify(g), joined(count, shape[1:]))
    slices = row_slices(values, reshape(indices, count), shape)
    return slices if may_be_sparse(params) else densify(slices)


def _dense_gradient(
    g: Gradient, indices: tf.Tensor, params: tf.Tensor, axis: Size, batch_dims: Size
) -> tf.Tensor:
    if batch_dims < 0:
        batch_dims += rank(indices)
    sums = add_along_axis(widen(densify(g)), indices, _source_shape(params), axis, batch_dims)
    return narrow(sums, g.dtype)


def _scatter_sum(
    g: tf.Tensor, indices: tf.Tensor, shape: Dimensions, policy: dict[str, Any]
) -> tf.Tensor:
    """The transpose of `tf.gather_nd` from a tensor of this shape."""
    sizes = dimensions(indices)
    count, depth = product(sizes[:-1]), sizes[-1]
    indices, target = reshape(indices, [count, depth]), shape
    if not are_known(depth) or depth == 0:  # The kernel needs an axis to index: lend it one.
        lent = 1 - tf.minimum(depth, 1)
        indices = tf.pad(indices, [[0, 0], [lent, 0]])
        target = joined(ones(lent), shape)
    terms = reshape(widen(g), joined([count], between(shape, depth, None)))
    target = tf.cast(tf.convert_to_tensor(target), indices.dtype)
    sums = _ops.ScatterNd(indices=indices, updates=terms, shape=target, **policy)
    return narrow(reshape(sums, shape), g.dtype)
