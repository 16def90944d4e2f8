"""Gathers. A lookup of whole rows has a sparse gradient, and any other a dense one."""

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.declare import Partial, formula, rule
from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.dimensions import (
    Dimensions,
    Size,
    are_known,
    dimensions,
    integers,
    joined,
    product,
    rank,
    reshape,
)
from tfgrads._core.tensors.sparse import as_index, densify, may_be_sparse, row_slices
from tfgrads._rules.array.indexing import add_along_axis, add_at, index_policy, keep_rows


@formula("GatherV2")
def gather(params: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor, *, batch_dims: int) -> Partial:
    """Any index dtype, axis and rank; half sums in float32; right in a v1 `cond` in a loop."""
    axis = integers(axis)
    if are_known(axis) and axis == 0:
        return gather_rows(params, indices)
    return _along_axis(params, indices, axis % rank(params), batch_dims)


@formula("Gather")
def gather_rows(params: tf.Tensor, indices: tf.Tensor) -> Partial:
    """Works in forward mode; half sums in float32; right in a v1 `cond` in a loop."""

    def in_params(g: tf.Tensor) -> Gradient:
        shape, count = _source_shape(params), [product(dimensions(indices))]
        slices = row_slices(reshape(g, joined(count, shape[1:])), reshape(indices, count), shape)
        return slices if may_be_sparse(params) else densify(slices)

    return in_params


@formula("ResourceGather")
def gather_from_variable(handle: tf.Tensor, indices: tf.Tensor, *, batch_dims: int) -> Partial:
    """Works in forward mode and with `batch_dims`; right in a v1 `cond` in a loop."""
    if batch_dims:
        return _along_axis(handle, indices, batch_dims, batch_dims)
    return gather_rows(handle, indices)


@rule("GatherNd", "ResourceGatherNd")
def gather_nd(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Forward mode, ignored and empty indices, any index dtype; half sums in float32."""
    params, indices = op.inputs
    g, shape, policy = densify(g), _source_shape(params), index_policy(op)
    known = _internals.static_shape(indices)
    if known is None or known[1:] != (1,) or not may_be_sparse(params):
        return [add_at(g, indices, shape, policy), None]
    rows = as_index(tf.raw_ops.Squeeze(input=indices, axis=[1]))
    if policy.get("bad_indices_policy") == "IGNORE":
        inside = (rows >= 0) & (rows < tf.cast(shape[0], rows.dtype))
        g, rows = keep_rows(inside, g), keep_rows(inside, rows)
    return [row_slices(g, rows, shape), None]


def _along_axis(params: tf.Tensor, indices: tf.Tensor, axis: Size, batch_dims: Size) -> Partial:
    if batch_dims < 0:
        batch_dims += rank(indices)
    return lambda g: add_along_axis(g, indices, _source_shape(params), axis, batch_dims)


def _source_shape(params: tf.Tensor) -> Dimensions:
    if params.dtype != tf.resource:
        known = _internals.static_shape(params)
        if known is not None and None not in known:
            return list(known)
    elif tf.executing_eagerly():
        return tf.raw_ops.VariableShape(input=params).numpy().tolist()
    with tf.device(params.device):  # A large table must not travel to have its shape read.
        is_variable = params.dtype == tf.resource
        return integers(_internals.variable_shape(params)) if is_variable else dimensions(params)
