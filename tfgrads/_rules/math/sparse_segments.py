"""The sparse segment ops. Each is linear, and its fused gradient op is its transpose."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import FIRST, Site, Wiring, by_slices, mend_pfor, within_slices
from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import dimensions, joined, shaped_like
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import densify, may_be_sparse, row_slices

_STEMS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def _picked(site: Site) -> Wiring:
    indices, segments = site.known(1), site.known(2)
    into, taken = (indices, segments) if site.step.type.endswith("Grad") else (segments, indices)
    return by_slices(site, None if taken is None else into, taken)


@formula(
    *_STEMS,
    *(f"{stem}WithNumSegments" for stem in _STEMS),
    linear=FIRST,
    stacking=within_slices,
    reads=_picked,
)
def reduction(
    x: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, *, sparse_gradient: bool, op_type: str
) -> Partial:
    """Has higher orders and forward mode; 0 with no indices, where stock leaves memory unset."""
    is_sparse = sparse_gradient and may_be_sparse(x)
    indices, ids = localize(indices), localize(ids)

    def in_x(g: tf.Tensor) -> Gradient:
        wide = widen(g)
        if not g.shape[1:].is_compatible_with(x.shape[1:]):
            wide = tf.broadcast_to(wide, joined(dimensions(g)[:1], dimensions(x)[1:]))
        with _internals.stop_recording():  # Not a `linear_pair`: the kernel also finds the rows.
            transposed = _sparse_transpose if is_sparse else _dense_transpose
            computed, rows = transposed(op_type, x, wide, indices, ids)

        def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
            places = _positions(indices, rows) if is_sparse else indices
            return [fused_gradient(inputs[0], places, ids, op_type=op_type)(densify(upstream[0]))]

        values = narrow(attach(lambda _: [computed], [wide], pullback)[0], g.dtype)
        return row_slices(values, rows, dimensions(x)) if is_sparse else values

    return in_x


@formula(*(f"{stem}Grad" for stem in _STEMS), linear=FIRST, stacking=within_slices, reads=_picked)
def fused_gradient(g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, *, op_type: str) -> Partial:
    """Stock has no rule."""
    reduce, count = _sibling(op_type, "WithNumSegments"), dimensions(g)[0]
    return lambda u: shaped_like(
        reduce(data=u, indices=indices, segment_ids=ids, num_segments=count), g
    )


@formula(*(f"{stem}GradV2" for stem in _STEMS))
def fused_sparse_gradient(
    g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, *, outs: Tensors, op_type: str
) -> Partial:
    """Stock has no rule."""
    return lambda u, _: fused_gradient(g, _positions(indices, outs[1]), ids, op_type=op_type)(u)


# pfor's converters mix up the rows of a batch whose last segments are empty.
mend_pfor(*(f"{stem}Grad" for stem in _STEMS))


def _sparse_transpose(
    op_type: str, x: tf.Tensor, g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    fused = _sibling(op_type, "GradV2")
    return fused(grad=g, indices=indices, segment_ids=ids, dense_output_dim0=dimensions(x)[0])


def _dense_transpose(
    op_type: str, x: tf.Tensor, g: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, None]:
    fused, shape, count = _sibling(op_type, "Grad"), dimensions(x), indices.shape.num_elements()
    zeros = lambda: tf.zeros(shape, g.dtype)

    def usual() -> tf.Tensor:
        # With the rules off, pfor batches this op wrongly if g has segments past the last id.
        used = g if tf.executing_eagerly() else g[: tf.cast(ids[-1], tf.int32) + 1]
        return fused(grad=used, indices=indices, segment_ids=ids, output_dim0=shape[0])

    if count is None:
        return shaped_like(either(tf.size(indices) > 0, usual, zeros), x), None
    return shaped_like(usual() if count else zeros(), x), None


def _sibling(op_type: str, suffix: str) -> Callable[..., tf.Tensor]:
    return getattr(tf.raw_ops, next(filter(op_type.startswith, _STEMS)) + suffix)


def _positions(indices: tf.Tensor, sorted_rows: tf.Tensor) -> tf.Tensor:
    return tf.searchsorted(tf.reshape(sorted_rows, [-1]), tf.reshape(indices, [-1]))
