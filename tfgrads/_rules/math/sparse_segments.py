"""The sparse segment ops. Each is linear, and its fused gradient op is its transpose."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.control import either
from tfgrads._core.custom import Tensors, attach, localize
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import shaped_like
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify, may_be_sparse, row_slices

Gradients = list[Gradient | None]

_STEMS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


@rule(*_STEMS, *(f"{stem}WithNumSegments" for stem in _STEMS))
def reduction(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Has higher orders and forward mode; 0 with no indices, where stock leaves memory unset."""
    x, indices, ids, *count = op.inputs
    is_sparse = op.get_attr("sparse_gradient") and may_be_sparse(x)
    indices, ids, wide = localize(indices), localize(ids), widen(densify(g))
    with _internals.stop_recording():
        transposed = _sparse_transpose if is_sparse else _dense_transpose
        computed, rows = transposed(op, wide, indices, ids)

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        places = _positions(indices, rows) if is_sparse else indices
        return [_reduced(op, upstream[0], places, ids, inputs[0])]

    values = narrow(attach(lambda _: [computed], [wide], pullback)[0], g.dtype)
    gradient = row_slices(values, rows, tf.shape(x)) if is_sparse else values
    return [gradient, None, None, *[None] * len(count)]


@rule(*(f"{stem}Grad" for stem in _STEMS))
def fused_gradient(op: tf.Operation, u: tf.Tensor) -> Gradients:
    """Stock has no rule."""
    g, indices, ids, _ = op.inputs
    return [_reduced(op, u, indices, ids, g), None, None, None]


@rule(*(f"{stem}GradV2" for stem in _STEMS))
def fused_sparse_gradient(op: tf.Operation, u: tf.Tensor, _: None) -> Gradients:
    """Stock has no rule."""
    g, indices, ids, _ = op.inputs
    return [_reduced(op, u, _positions(indices, op.outputs[1]), ids, g), None, None, None]


def _sparse_transpose(
    op: tf.Operation, g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    fused, length = _sibling(op, "GradV2"), tf.shape(op.inputs[0])[0]
    return fused(grad=g, indices=indices, segment_ids=ids, dense_output_dim0=length)


def _dense_transpose(
    op: tf.Operation, g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, None]:
    fused, shape = _sibling(op, "Grad"), tf.shape(op.inputs[0])

    def usual() -> tf.Tensor:
        # Vectorising the op goes wrong if segments follow the last one that has an index.
        used = g[: tf.cast(ids[-1], tf.int32) + 1]
        return fused(grad=used, indices=indices, segment_ids=ids, output_dim0=shape[0])

    if indices.shape.num_elements() == 0:
        return tf.zeros(shape, g.dtype), None
    dense = either(tf.size(indices) > 0, usual, lambda: tf.zeros(shape, g.dtype))
    return shaped_like(dense, op.inputs[0]), None


def _reduced(
    op: tf.Operation, data: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, like: tf.Tensor
) -> tf.Tensor:
    """The reduction of op's family, into as many segments as `like` has."""
    reduce = _sibling(op, "WithNumSegments")
    data, count = densify(data), tf.shape(like)[0]
    reduced = reduce(data=data, indices=indices, segment_ids=ids, num_segments=count)
    return shaped_like(reduced, like)


def _sibling(op: tf.Operation, suffix: str) -> Callable[..., tf.Tensor]:
    return getattr(tf.raw_ops, next(filter(op.type.startswith, _STEMS)) + suffix)


def _positions(indices: tf.Tensor, sorted_rows: tf.Tensor) -> tf.Tensor:
    return tf.searchsorted(tf.reshape(sorted_rows, [-1]), tf.reshape(indices, [-1]))
