"""The groups of elements that a reduction combines: along axes, or by segment id.

Both kinds have `sum` and `prod`, which give a value per group; `spread`, which hands each element
its group's value; and `lined_up`, which puts each group's elements next to each other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfgrads._core.primitives.attach import localize
from tfgrads._core.tensors.dimensions import Size, align_with, dimensions, integers, joined, reshape
from tfgrads._core.tensors.selection import replace_where
from tfgrads._core.tensors.sparse import as_index
from tfgrads._internals import static_shape
from tfgrads._numerics.reductions.chains import Chain

_ops = tf.raw_ops
_HIGHEST_BROADCAST_RANK = 5


class Lineup(NamedTuple):
    """Groups as chains. `arrange` moves a tensor into the chains' layout and `restore` back."""

    chain: Chain
    arrange: Callable[[tf.Tensor], tf.Tensor]
    restore: Callable[[tf.Tensor], tf.Tensor]


class Axes:
    """The groups of x in a reduction over `axes`."""

    def __init__(self, x: tf.Tensor, axes: tf.Tensor, keep_dims: bool) -> None:
        self._x, self._axes, self._keep_dims = x, axes, keep_dims
        self._shape = static_shape(x)
        self._broadcasts = self._shape is not None and len(self._shape) <= _HIGHEST_BROADCAST_RANK
        self._known_axes = None
        if self._shape is not None and not tf.is_tensor(known := integers(axes)):
            self._known_axes = sorted(axis % len(self._shape) for axis in tf.nest.flatten(known))

    @classmethod
    def local(cls, x: tf.Tensor, axes: tf.Tensor, keep_dims: bool) -> "Axes":
        """Groups for use in a custom gradient, which cannot reach into an outer graph."""
        return cls(localize(x), localize(axes), keep_dims)

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Sum(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def prod(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Prod(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def max(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Max(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def size(self, dtype: tf.DType) -> tf.Tensor:
        """The size of a group, or 1 if that is 0."""
        if self._shape is not None and self._known_axes is not None:
            sizes: list[Any] = [self._shape[axis] for axis in self._known_axes]
            if None not in sizes:
                return tf.convert_to_tensor(float(math.prod(sizes) or 1), dtype)
        shape = tf.shape(self._x, tf.int64)
        if self._known_axes is None:
            sizes = tf.where(self._is_reduced(), shape, tf.ones_like(shape))
        else:
            sizes = tf.gather(shape, tf.constant(self._known_axes, tf.int32))
        return tf.cast(tf.maximum(tf.reduce_prod(sizes), 1), dtype)

    def spread(self, y: tf.Tensor) -> tf.Tensor:
        """A value per group, in a shape that broadcasts against x.

        As in stock's rules, y may have any shape of the right size, or broadcast to the groups.
        """
        if not self._broadcasts:
            return self._tiled(y)
        given, shape, axes = static_shape(y), self._shape or (), self._known_axes
        if given == ():
            return y
        if axes is None:
            return y if self._keep_dims else tf.reshape(y, self._kept_shape())
        kept: list[Any] = [1 if axis in axes else size for axis, size in enumerate(shape)]
        if self._keep_dims and (None in kept or y.shape.num_elements() != math.prod(kept)):
            return y
        if None not in kept:
            return reshape(y, kept)
        if kept.count(None) == 1 and 0 not in kept:
            return _ops.Reshape(tensor=y, shape=[-1 if size is None else size for size in kept])
        return reshape(y, [1 if a in axes else n for a, n in enumerate(dimensions(self._x))])

    def fill(self, y: tf.Tensor) -> tf.Tensor:
        """A value per group, in the shape of x."""
        if self._shape is None or not self._broadcasts:
            return self._tiled(y)
        shape = self._shape if self._shape and None not in self._shape else tf.shape(self._x)
        return _ops.BroadcastTo(input=self.spread(y), shape=shape)

    def lined_up(self, like: tf.Tensor) -> Lineup:
        reduced, shape = self._is_reduced(), tf.shape(like)
        moved = tf.cast(reduced, tf.int32)
        # Kept axes go first, and reduced axes last.
        places = tf.where(reduced, tf.size(shape) - tf.cumsum(moved, reverse=True), 0)
        places += tf.where(reduced, 0, tf.cumsum(1 - moved, exclusive=True))
        order = tf.math.invert_permutation(places)
        count = tf.reduce_prod(tf.where(reduced, 1, shape))
        length = tf.reduce_prod(tf.where(reduced, shape, 1))
        return Lineup(
            Chain.of_length(length),
            lambda x: tf.reshape(tf.transpose(x, order), [count, length, 1]),
            lambda x: tf.transpose(tf.reshape(x, tf.gather(shape, order)), places),
        )

    def _is_reduced(self) -> tf.Tensor:
        rank = tf.rank(self._x)
        axes = tf.cast(tf.reshape(self._axes, [-1, 1]), tf.int32)
        return tf.reduce_any(tf.equal(tf.where(axes < 0, axes + rank, axes), tf.range(rank)), 0)

    def _kept_shape(self) -> tf.Tensor:
        return tf.where(self._is_reduced(), 1, tf.shape(self._x))

    def _tiled(self, y: tf.Tensor) -> tf.Tensor:
        kept = self._kept_shape()
        flat = tf.broadcast_to(tf.reshape(y, [-1]), [tf.reduce_prod(kept)])
        tiled = tf.tile(tf.reshape(flat, kept), tf.where(self._is_reduced(), tf.shape(self._x), 1))
        tiled.set_shape(self._x.shape)
        return tiled


class SortedSegments:
    """The groups of a segment op whose ids are in order and in range."""

    def __init__(self, ids: tf.Tensor) -> None:
        self._ids = localize(ids)

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.segment_sum(x, self._ids)

    def prod(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.segment_prod(x, self._ids)

    def spread(self, y: tf.Tensor) -> tf.Tensor:
        return _ops.GatherV2(params=y, indices=self._ids, axis=0)

    def lined_up(self, like: tf.Tensor) -> Lineup:
        shape = tf.shape(like)
        return Lineup(
            Chain.of_runs(self._ids),
            lambda x: tf.reshape(x, [1, shape[0], tf.reduce_prod(shape[1:])]),
            lambda x: tf.reshape(x, shape),
        )


class Segments:
    """The groups of a segment op with `count` outputs, and a last one of all that it drops."""

    def __init__(self, ids: tf.Tensor, count: Size) -> None:
        ids = as_index(ids)
        self._count = count if isinstance(count, int) else tf.cast(count, ids.dtype)
        last = tf.convert_to_tensor(self._count, ids.dtype)
        is_dropped = _ops.Less(x=ids, y=0)
        self._ids = _ops.SelectV2(condition=is_dropped, t=last, e=_ops.Minimum(x=ids, y=last))

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(x, self._ids, self._count + 1)

    def prod(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_prod(x, self._ids, self._count + 1)

    def spread(self, y: tf.Tensor) -> tf.Tensor:
        return _ops.GatherV2(params=y, indices=self._ids, axis=0)

    def ones_where_dropped(self, x: tf.Tensor) -> tf.Tensor:
        return replace_where(align_with(tf.equal(self._ids, self._count), x), x, 1)

    def lined_up(self, like: tf.Tensor) -> Lineup:
        shape, length = tf.shape(like), tf.size(self._ids)
        width = tf.reduce_prod(shape[tf.rank(self._ids) :])
        ids, order = tf.math.top_k(tf.reshape(self._ids, [length]), length)
        places = tf.math.invert_permutation(order)
        return Lineup(
            Chain.of_runs(ids),
            lambda x: tf.gather(tf.reshape(x, [1, length, width]), order, axis=1),
            lambda x: tf.reshape(tf.gather(x, places, axis=1), shape),
        )


Groups: TypeAlias = Axes | SortedSegments | Segments


def with_zero_row(y: tf.Tensor) -> tf.Tensor:
    """A value per output segment, and 0 for the group that `Segments` adds."""
    return tf.concat([y, tf.zeros(joined([1], dimensions(y)[1:]), y.dtype)], 0)
