"""The sparse segment ops. Each is linear, and its fused gradient op is its transpose."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.control import either
from tfgrads._core.custom import attach, localize
from tfgrads._core.declare import rule
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify, is_forward_mode

Gradients = list[Gradient | None]

_STEMS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


@rule(*_STEMS, *(f"{stem}WithNumSegments" for stem in _STEMS))
def reduction(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Has higher orders and forward mode; 0 with no indices, where stock leaves memory unset."""
    x, indices, ids = op.inputs[0], localize(op.inputs[1]), localize(op.inputs[2])
    shape, wide = tf.shape(x), widen(densify(g))
    arguments = {"indices": indices, "segment_ids": ids}

    def with_transpose(y: tf.Tensor, rows: Callable[[], tf.Tensor]) -> tf.Tensor:
        pullback = lambda inputs, upstream: [_reduced(op, upstream[0], rows(), ids, inputs[0])]
        return narrow(attach(lambda _: [y], [wide], pullback)[0], g.dtype)

    if op.get_attr("sparse_gradient") and not is_forward_mode(g):
        with _internals.stop_recording():
            values, rows = _sibling(op, "GradV2")(
                grad=wide, dense_output_dim0=shape[0], **arguments
            )
        values = with_transpose(values, lambda: _positions(indices, rows))
        gradient = tf.IndexedSlices(values, rows, shape)
    else:

        def fused() -> tf.Tensor:
            # Vectorising this op goes wrong if segments follow the last one that has an index.
            used = wide[: tf.cast(ids[-1], tf.int32) + 1]
            return _sibling(op, "Grad")(grad=used, output_dim0=shape[0], **arguments)

        with _internals.stop_recording():
            dense = _unless_empty(indices, fused, lambda: tf.zeros(shape, wide.dtype))
        dense.set_shape(x.shape)
        gradient = with_transpose(dense, lambda: indices)
    return [gradient, *[None] * (len(op.inputs) - 1)]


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


def _reduced(
    op: tf.Operation, data: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, like: tf.Tensor
) -> tf.Tensor:
    """The reduction of op's family, into as many segments as `like` has."""
    reduce = _sibling(op, "WithNumSegments")
    data, count = densify(data), tf.shape(like)[0]
    reduced = reduce(data=data, indices=indices, segment_ids=ids, num_segments=count)
    reduced.set_shape(like.shape)
    return reduced


def _sibling(op: tf.Operation, suffix: str) -> Callable[..., tf.Tensor]:
    return getattr(tf.raw_ops, next(filter(op.type.startswith, _STEMS)) + suffix)


def _positions(indices: tf.Tensor, sorted_rows: tf.Tensor) -> tf.Tensor:
    return tf.searchsorted(tf.reshape(sorted_rows, [-1]), tf.reshape(indices, [-1]))


def _unless_empty(
    x: tf.Tensor, usual: Callable[[], tf.Tensor], empty: Callable[[], tf.Tensor]
) -> tf.Tensor:
    size = x.shape.num_elements()
    if size is None:
        return either(tf.size(x) > 0, usual, empty)
    return usual() if size else empty()
