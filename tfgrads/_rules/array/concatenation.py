"""Concatenation. A sparse gradient stays sparse wherever the axis is known."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import Size, are_known, dimensions, integers, shaped_like
from tfgrads._core.sparse import densify, row_slices
from tfgrads._internals import static_shape


@rule("ConcatV2")
def concat(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works with an int64 axis, at any rank, and for a sparse gradient with unknown axis."""
    *parts, axis = op.inputs
    return [*_split(g, parts, integers(axis)), None]


@rule("Concat")
def concat_with_axis_first(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works at any rank, and for a sparse gradient with unknown axis."""
    axis, *parts = op.inputs
    return [None, *_split(g, parts, integers(axis))]


def _split(g: Gradient, parts: Sequence[tf.Tensor], axis: Size) -> list[Gradient]:
    lengths = [_length(x, axis) for x in parts]
    if isinstance(g, tf.IndexedSlices) and are_known(axis):
        ranks = [x.shape.rank for x in parts if x.shape.rank]
        axis = axis % ranks[0] if ranks else axis
        if axis == 0:
            return _split_rows(g, parts, lengths)
        if axis > 0:
            pieces = _cut(g.values, lengths, axis)
            shapes = map(dimensions, parts)
            return [row_slices(v, g.indices, s) for v, s in zip(pieces, shapes, strict=True)]
    return list(map(shaped_like, _cut(densify(g), lengths, axis), parts))


def _length(x: tf.Tensor, axis: Size) -> Size:
    shape = static_shape(x)
    known = shape[axis] if shape is not None and are_known(axis) else None
    return tf.shape(x, tf.int32)[axis] if known is None else known


def _cut(g: tf.Tensor, lengths: list[Size], axis: Size) -> list[tf.Tensor]:
    rank = g.shape.rank
    if (
        not tf.executing_eagerly()
        and are_known(rank, axis, lengths)
        and _slices_well(rank, lengths)
    ):
        before, after = axis % rank, rank - 1 - axis % rank
        starts = itertools.accumulate(lengths[:-1], initial=0)
        return [
            tf.raw_ops.Slice(
                input=g,
                begin=[0] * before + [start] + [0] * after,
                size=[-1] * before + [length] + [-1] * after,
            )
            for start, length in zip(starts, lengths, strict=True)
        ]
    return tf.raw_ops.SplitV(value=g, size_splits=lengths, axis=axis, num_split=len(lengths))


def _slices_well(rank: int, lengths: list[Size]) -> bool:
    """A graph runs separate slices in parallel and prunes the unused, if there are not many."""
    return rank <= 6 and len(lengths) <= 16


def _split_rows(
    g: tf.IndexedSlices, parts: Sequence[tf.Tensor], lengths: list[Size]
) -> list[Gradient]:
    edges = [tf.cast(n, g.indices.dtype) for n in itertools.accumulate(lengths, initial=0)]

    def share(x: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> Gradient:
        inside = tf.where((g.indices >= start) & (g.indices < stop))[:, 0]
        rows = tf.gather(g.indices, inside) - start
        return row_slices(tf.gather(g.values, inside), rows, dimensions(x))

    return list(map(share, parts, edges, edges[1:]))
