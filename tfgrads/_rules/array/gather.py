"""Gathers. A lookup of whole rows has a sparse gradient, and any other a dense one."""

from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import (
    FINITE,
    FIRST,
    Site,
    Stack,
    Step,
    Wiring,
    at_the_ends,
    constant,
    describe,
    moved,
    with_rows,
)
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
from tfgrads._rules.array import indexing


def _stacked(step: Step, table: Any, index: Any, axis: Any = None) -> tf.Tensor | None:
    known, batch = 0 if axis is None else constant(axis), step.attributes.get("batch_dims", 0)
    if known == batch == 0 and not isinstance(table, Stack):
        return step.run([table, index.values, axis])[0]
    if known is None or step.type == "ResourceGather":
        return None
    known, batch = known % table.shape.rank, batch + index.shape.rank * (batch < 0)
    if batch or (isinstance(table, Stack) and isinstance(index, Stack)):
        return tf.gather(*with_rows([table, index], [0, 1]), axis=known + 1, batch_dims=batch + 1)
    if isinstance(table, Stack):
        return tf.gather(table.values, index, axis=known + 1)
    return moved(tf.gather(table, index.values, axis=known), known, 0)


def _stacked_nd(step: Step, table: Any, index: Any) -> list[tf.Tensor] | None:
    if not isinstance(table, Stack):
        return step.run([table, index.values])
    indices = indexing.with_row_index(index, table.count)
    return None if indices is None else step.run([table.values, indices])


def _anywhere_on_axis(site: Site) -> Wiring | None:
    if (axis := site.known(2)) is None:
        return None
    leading = int(axis) % site.sources.ndim
    return at_the_ends(site, leading, site.sources.ndim - leading - 1)


def _any_slice(site: Site) -> Wiring:
    return at_the_ends(site, trailing=site.sources.ndim - site.shape_of(1)[-1])


@formula(
    "GatherV2", linear=FIRST, selects=True, counts=FIRST, stacking=_stacked, reads=_anywhere_on_axis
)
def gather(params: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor, *, batch_dims: int) -> Partial:
    """Any index dtype, axis and rank; half sums in float32; right in a v1 `cond` in a loop."""
    axis = integers(axis)
    if are_known(axis) and axis == 0:
        return gather_rows(params, indices)
    return _along_axis(params, indices, axis % rank(params), batch_dims)


@formula("Gather", linear=FIRST, selects=True, stacking=_stacked)
def gather_rows(params: tf.Tensor, indices: tf.Tensor) -> Partial:
    """Works in forward mode; half sums in float32; right in a v1 `cond` in a loop."""

    def in_params(g: tf.Tensor) -> Gradient:
        shape, count = _source_shape(params), [product(dimensions(indices))]
        slices = row_slices(reshape(g, joined(count, shape[1:])), reshape(indices, count), shape)
        return slices if may_be_sparse(params) else densify(slices)

    return in_params


@formula("ResourceGather", gives=FINITE, harmless=True, stacking=_stacked)
def gather_from_variable(handle: tf.Tensor, indices: tf.Tensor, *, batch_dims: int) -> Partial:
    """Works in forward mode and with `batch_dims`; right in a v1 `cond` in a loop."""
    if batch_dims:
        return _along_axis(handle, indices, batch_dims, batch_dims)
    return gather_rows(handle, indices)


@rule("GatherNd", "ResourceGatherNd")
def gather_nd(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Forward mode, ignored and empty indices, any index dtype; half sums in float32."""
    params, indices = op.inputs
    g, shape, policy = densify(g), _source_shape(params), indexing.index_policy(op)
    known = _internals.static_shape(indices)
    if known is None or known[1:] != (1,) or not may_be_sparse(params):
        return [indexing.add_at(g, indices, shape, policy), None]
    rows = as_index(tf.raw_ops.Squeeze(input=indices, axis=[1]))
    if policy.get("bad_indices_policy") == "IGNORE":
        inside = (rows >= 0) & (rows < tf.cast(shape[0], rows.dtype))
        g, rows = indexing.keep_rows(inside, g), indexing.keep_rows(inside, rows)
    return [row_slices(g, rows, shape), None]


describe("GatherNd", linear=FIRST, selects=True, stacking=_stacked_nd, reads=_any_slice)
describe("ResourceGatherNd", gives=FINITE, harmless=True, stacking=_stacked_nd)


def _along_axis(params: tf.Tensor, indices: tf.Tensor, axis: Size, batch_dims: Size) -> Partial:
    if batch_dims < 0:
        batch_dims += rank(indices)
    return lambda g: indexing.add_along_axis(g, indices, _source_shape(params), axis, batch_dims)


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
