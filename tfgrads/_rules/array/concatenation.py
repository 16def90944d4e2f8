"""Concatenation. A sparse gradient stays sparse wherever the axis is known."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import ALL, FIRST, Step, along_axes, describe, stacks, with_rows
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.dimensions import Size, are_known, dimensions, integers, shaped_like
from tfgrads._core.tensors.sparse import densify, row_slices
from tfgrads._internals import static_shape


@formula(
    "ConcatV2",
    sparse=True,
    linear=slice(-1),
    selects=True,
    uses_all=True,
    stacking=along_axes(-1, slice(-1)),
)
def concat(*parts_and_axis: tf.Tensor) -> Partials:
    """Works with an int64 axis, at any rank, and for a sparse gradient with unknown axis."""
    *parts, axis = parts_and_axis
    pieces = shared(lambda g: _split(g, parts, integers(axis)))
    return [lambda g, index=index: pieces(g)[index] for index in range(len(parts))]


@formula(
    "Concat",
    sparse=True,
    linear=slice(1, None),
    selects=True,
    stacking=along_axes(0, slice(1, None)),
)
def concat_with_axis_first(axis: tf.Tensor, *parts: tf.Tensor) -> Partials:
    """Works at any rank, and for a sparse gradient with unknown axis."""
    return [None, *concat(*parts, axis)]


describe(
    "Split", linear=slice(1, 2), selects=True, uses_all=True, stacking=along_axes(0, slice(1, 2))
)
describe("SplitV", linear=FIRST, selects=True, stacking=along_axes(2))


@stacks("Pack", "Unpack", linear=ALL, selects=True, uses_all=True, counts=ALL)
def along_new_axis(step: Step, *parts: Any) -> list[tf.Tensor]:
    axis = step.attributes["axis"]
    return step.run(with_rows(parts, range(len(parts))), axis=axis + (axis >= 0))


def _split(g: Gradient, parts: Sequence[tf.Tensor], axis: Size) -> list[Gradient]:
    lengths = [_length(x, axis) for x in parts]
    cut = lambda x: tf.raw_ops.SplitV(value=x, size_splits=lengths, axis=axis, num_split=len(parts))
    if len(parts) == 1:
        return [g]
    if isinstance(g, tf.IndexedSlices) and are_known(axis):
        ranks = [x.shape.rank for x in parts if x.shape.rank]
        axis = axis % ranks[0] if ranks else axis
        if axis == 0:
            return _split_rows(g, parts, lengths)
        if axis > 0:
            pieces = cut(g.values)
            shapes = map(dimensions, parts)
            return [row_slices(v, g.indices, s) for v, s in zip(pieces, shapes, strict=True)]
    return list(map(shaped_like, cut(densify(g)), parts))


def _length(x: tf.Tensor, axis: Size) -> Size:
    shape = static_shape(x)
    known = shape[axis] if shape is not None and are_known(axis) else None
    return tf.shape(x, tf.int32)[axis] if known is None else known


def _split_rows(
    g: tf.IndexedSlices, parts: Sequence[tf.Tensor], lengths: list[Size]
) -> list[Gradient]:
    edges = [tf.cast(n, g.indices.dtype) for n in itertools.accumulate(lengths, initial=0)]

    def share(x: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> Gradient:
        inside = tf.where((g.indices >= start) & (g.indices < stop))[:, 0]
        rows = tf.gather(g.indices, inside) - start
        return row_slices(tf.gather(g.values, inside), rows, dimensions(x))

    return list(map(share, parts, edges, edges[1:]))
