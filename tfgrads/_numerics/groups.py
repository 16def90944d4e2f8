"""The groups of elements that a reduction combines: along axes, or by segment id.

Both kinds have `sum` and `prod`, which give a value per group; `spread`, which hands each element
its group's value; and `lined_up`, which puts each group's elements next to each other.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfgrads._core.absorbing import one_where
from tfgrads._core.custom import localize
from tfgrads._internals import static_shape
from tfgrads._numerics.chains import Chain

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
        if self._shape is not None and (known := tf.get_static_value(axes)) is not None:
            self._known_axes = sorted(int(axis) % len(self._shape) for axis in known.flat)

    @classmethod
    def of(cls, op: tf.Operation) -> "Axes":
        x, axes = op.inputs
        return cls(x, axes, op.get_attr("keep_dims"))

    def localized(self) -> "Axes":
        """These groups, for use in a custom gradient, which cannot reach into an outer graph."""
        local = copy.copy(self)
        local._x, local._axes = localize(self._x), localize(self._axes)
        return local

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Sum(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def prod(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Prod(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def max(self, x: tf.Tensor) -> tf.Tensor:
        return _ops.Max(input=x, axis=self._axes, keep_dims=self._keep_dims)

    def size(self, like: tf.Tensor) -> tf.Tensor:
        """The size of a group, or 1 if that is 0. `like` has a value per group, and the dtype."""
        if self._shape is not None and self._known_axes is not None:
            sizes: list[Any] = [self._shape[axis] for axis in self._known_axes]
            if None not in sizes:
                return tf.convert_to_tensor(float(math.prod(sizes) or 1), like.dtype)
        size = tf.math.floordiv(tf.size(self._x, tf.int64), tf.maximum(tf.size(like, tf.int64), 1))
        return tf.cast(tf.maximum(size, 1), like.dtype)

    def spread(self, y: tf.Tensor) -> tf.Tensor:
        """A value per group, in a shape that broadcasts against x."""
        if not self._broadcasts:
            return self._tiled(y)
        if self._keep_dims:
            return y
        if self._known_axes is None:
            return tf.reshape(y, tf.where(self._is_reduced(), 1, tf.shape(self._x)))
        leading = sum(axis == index for index, axis in enumerate(self._known_axes))
        for axis in self._known_axes[leading:]:
            y = _ops.ExpandDims(input=y, axis=axis - leading)
        return y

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

    def _tiled(self, y: tf.Tensor) -> tf.Tensor:
        reduced, shape = self._is_reduced(), tf.shape(self._x)
        tiled = tf.tile(tf.reshape(y, tf.where(reduced, 1, shape)), tf.where(reduced, shape, 1))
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
        return tf.gather(y, self._ids)

    def lined_up(self, like: tf.Tensor) -> Lineup:
        shape = tf.shape(like)
        return Lineup(
            Chain.of_runs(self._ids),
            lambda x: tf.reshape(x, [1, shape[0], tf.reduce_prod(shape[1:])]),
            lambda x: tf.reshape(x, shape),
        )


class Segments:
    """The groups of a segment op with `count` outputs, and a last one of all that it drops."""

    def __init__(self, ids: tf.Tensor, count: tf.Tensor) -> None:
        if ids.dtype != tf.int64:
            ids = tf.cast(ids, tf.int32)
        self._count = tf.cast(count, ids.dtype)
        self._ids = tf.where(ids < 0, self._count, tf.minimum(ids, self._count))

    def sum(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(x, self._ids, self._count + 1)

    def prod(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_prod(x, self._ids, self._count + 1)

    def spread(self, y: tf.Tensor) -> tf.Tensor:
        return tf.gather(y, self._ids)

    def ones_where_dropped(self, x: tf.Tensor) -> tf.Tensor:
        return one_where(align_with(tf.equal(self._ids, self._count), x), x)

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
    return tf.concat([y, tf.zeros(tf.concat([[1], tf.shape(y)[1:]], 0), y.dtype)], 0)


def align_with(leading: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Append axes of size 1 to a tensor that spans the first axes of x."""
    ones = tf.ones([tf.rank(x) - tf.rank(leading)], tf.int32)
    return tf.reshape(leading, tf.concat([tf.shape(leading), ones], 0))
