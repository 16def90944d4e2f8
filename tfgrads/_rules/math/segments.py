"""Reductions by segment id. The V2 ops, which only XLA runs, drop ids as the unsorted ones do."""

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.declare import rule
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._core.xla import computed_once
from tfgrads._numerics.groups import Segments, SortedSegments, align_with, with_zero_row
from tfgrads._numerics.products import product_of_others

Gradients = tuple[tf.Tensor | None, ...]


@rule("UnsortedSegmentSum", "SegmentSumV2")
def unsorted_sum(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """A dropped id gets 0, also past the last segment and when there are no segments."""
    segments, g = _unsorted(op, g)
    return segments.spread(g), None, None


@rule("SegmentMean")
def mean(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """No NaN from an empty segment in forward mode; counts in float32 for half precision."""
    ids, wide = op.inputs[1], widen(densify(g))
    segments = SortedSegments(ids)
    sizes = tf.cast(tf.maximum(segments.sum(tf.ones_like(ids)), 1), wide.dtype)
    return narrow(segments.spread(wide / align_with(sizes, wide)), g.dtype), None


@rule("SegmentMax", "SegmentMin")
def extreme(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """No NaN from an empty segment in forward mode; counts ties in float32 for half precision."""
    x, ids = op.inputs
    return _shared_by_ties(x, op.outputs[0], densify(g), SortedSegments(ids)), None


@rule("UnsortedSegmentMax", "UnsortedSegmentMin", "SegmentMaxV2", "SegmentMinV2")
def unsorted_extreme(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right with empty and dropped segments, also in forward mode; counts ties in float32."""
    segments, g = _unsorted(op, g)
    return _shared_by_ties(op.inputs[0], with_zero_row(op.outputs[0]), g, segments), None, None


@rule("SegmentProd")
def product(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right at zeros at every order, for complex values, and where a product underflows."""
    x, ids = op.inputs
    return _times_others(x, densify(g), SortedSegments(ids)), None


@rule("UnsortedSegmentProd", "SegmentProdV2")
def unsorted_product(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right at zeros at every order, for complex values and dropped ids, and past underflow."""
    segments, g = _unsorted(op, g)
    return _times_others(segments.ones_where_dropped(op.inputs[0]), g, segments), None, None


def _unsorted(op: tf.Operation, g: tf.Tensor) -> tuple[Segments, tf.Tensor]:
    g = densify(g)
    return Segments(op.inputs[1], tf.shape(g)[0]), with_zero_row(g)


def _shared_by_ties(
    x: tf.Tensor, out: tf.Tensor, g: tf.Tensor, segments: Segments | SortedSegments
) -> tf.Tensor:
    wide = widen(g)
    chosen = tf.cast(tf.equal(computed_once(x), segments.spread(out)), wide.dtype)
    shares = segments.spread(wide / tf.maximum(segments.sum(chosen), 1))
    return narrow(tf.raw_ops.MulNoNan(x=shares, y=chosen), g.dtype)


def _times_others(x: tf.Tensor, g: tf.Tensor, segments: Segments | SortedSegments) -> tf.Tensor:
    slope = product_of_others(tf.math.conj(widen(x)), segments)
    return narrow(times(slope, segments.spread(widen(g))), g.dtype)
