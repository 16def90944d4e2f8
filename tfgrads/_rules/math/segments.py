"""Reductions by segment id. The V2 ops, which only XLA runs, drop ids as the unsorted ones do."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import (
    FIRST,
    Stack,
    Step,
    describe,
    in_segments,
    moved,
    repeated,
    sums,
    within_slices,
)
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import align_with, dimensions, integers, reshape, stretched
from tfgrads._core.tensors.placement import computed_once
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._numerics.reductions.groups import Segments, SortedSegments, with_zero_row
from tfgrads._numerics.reductions.products import product_of_others


def _by_ids(step: Step, x: Any, ids: Any, count: Any) -> tf.Tensor | None:
    if isinstance(count, Stack):
        return None
    if not isinstance(ids, Stack):
        return moved(step.run([moved(x.values, 0, ids.shape.rank), ids, count])[0], 1, 0)
    # Each row gets segments of its own, and an id that is out of range stays so.
    rows, own, size = ids.count, tf.cast(ids.values, tf.int64), tf.cast(count, tf.int64)
    total = tf.multiply(size, tf.cast(rows, tf.int64))
    shifted = own + align_with(tf.range(rows, dtype=tf.int64) * size, own)
    joint = tf.where(own < 0, own, tf.where(own < size, shifted, total))
    [result] = step.run([repeated(x, rows), joint, total])
    return reshape(result, [rows, integers(count), *dimensions(result)[1:]])


describe("UnsortedSegmentSum", linear=FIRST, bounds=sums, stacking=_by_ids, reads=in_segments)
describe(
    "UnsortedSegmentMax",
    "UnsortedSegmentMin",
    "UnsortedSegmentProd",
    stacking=_by_ids,
    reads=in_segments,
)
describe("SegmentSum", linear=FIRST, bounds=sums, stacking=within_slices, reads=in_segments)


@formula("UnsortedSegmentSum", "SegmentSumV2")
def unsorted_sum(_: None, ids: tf.Tensor) -> Partial:
    """A dropped id gets 0, also past the last segment and when there are no segments."""
    return lambda g: Segments(ids, dimensions(g)[0]).spread(with_zero_row(g))


@formula("SegmentMean", linear=FIRST, bounds=sums, stacking=within_slices, reads=in_segments)
def mean(x: tf.Tensor, ids: tf.Tensor) -> Partial:
    """No NaN from an empty segment in forward mode; counts in float32 for half precision."""
    segments = SortedSegments(ids)
    sizes = align_with(tf.maximum(segments.sum(tf.ones_like(ids)), 1), x)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        wide = widen(g)
        return narrow(stretched(segments.spread(wide / tf.cast(sizes, wide.dtype)), x), g.dtype)

    return in_x


@formula("SegmentMax", "SegmentMin", stacking=within_slices, reads=in_segments)
def extreme(x: tf.Tensor, ids: tf.Tensor, *, out: tf.Tensor) -> Partial:
    """No NaN from an empty segment in forward mode; counts ties in float32 for half precision."""
    return lambda g: _shared_by_ties(x, out, g, SortedSegments(ids))


@formula("UnsortedSegmentMax", "UnsortedSegmentMin", "SegmentMaxV2", "SegmentMinV2")
def unsorted_extreme(x: tf.Tensor, ids: tf.Tensor, *, out: tf.Tensor) -> Partial:
    """Right with empty and dropped segments, also in forward mode; counts ties in float32."""
    segments, extremes = Segments(ids, dimensions(out)[0]), with_zero_row(out)
    return lambda g: _shared_by_ties(x, extremes, with_zero_row(stretched(g, out)), segments)


@formula("SegmentProd", holomorphic=True, widened=True, stacking=within_slices, reads=in_segments)
def product(x: tf.Tensor, ids: tf.Tensor, *, out: tf.Tensor) -> Partial:
    """Right at zeros at every order, for complex values, and where a product underflows."""
    segments = SortedSegments(ids)
    return lambda g: times(product_of_others(x, segments), segments.spread(stretched(g, out)))


@formula("UnsortedSegmentProd", "SegmentProdV2", holomorphic=True, widened=True)
def unsorted_product(x: tf.Tensor, ids: tf.Tensor, *, out: tf.Tensor) -> Partial:
    """Right at zeros at every order, for complex values and dropped ids, and past underflow."""
    segments = Segments(ids, dimensions(out)[0])
    others = product_of_others(segments.ones_where_dropped(x), segments)
    return lambda g: times(others, segments.spread(with_zero_row(stretched(g, out))))


def _shared_by_ties(
    x: tf.Tensor, out: tf.Tensor, g: tf.Tensor, segments: Segments | SortedSegments
) -> tf.Tensor:
    # x is compared in its own dtype, since XLA may skip its rounding if it is cast to float32.
    wide = widen(g)
    chosen = tf.cast(tf.equal(computed_once(x), segments.spread(out)), wide.dtype)
    shares = segments.spread(wide / tf.maximum(segments.sum(chosen), 1))
    return narrow(tf.raw_ops.MulNoNan(x=shares, y=chosen), g.dtype)
