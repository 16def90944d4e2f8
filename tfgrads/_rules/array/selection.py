"""Ops that copy, reorder or pick out elements."""

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import (
    dimensions,
    integers,
    joined,
    ones,
    product,
    rank,
    reshape,
    shaped_like,
)
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._rules.array.gather import add_along_axis

_ops = tf.raw_ops


@rule("Snapshot", "DeepCopy", "GuaranteeConst")
def copy(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Stock has no rule."""
    return [g]


@rule("Transpose", "ConjugateTranspose")
def transpose(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works with negative axes in the permutation."""
    order = integers(op.inputs[1])
    if isinstance(order, list):
        inverse = sorted(range(len(order)), key=lambda i: order[i] % len(order))
    else:
        inverse = tf.math.invert_permutation(order % tf.size(order))
    return [getattr(_ops, op.type)(x=densify(g), perm=inverse), None]


@rule("TopKV2")
def top_k(op: tf.Operation, g: Gradient, _: tf.Tensor) -> list[Gradient | None]:
    """Works with int16 and int64 indices, and for empty tensors."""
    x, last = op.inputs[0], rank(op.inputs[0]) - 1
    return [add_along_axis(densify(g), op.outputs[1], dimensions(x), last, batch_dims=last), None]


@rule("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def unique(op: tf.Operation, g: Gradient, *_: tf.Tensor) -> list[Gradient | None]:
    """Stock has no rule. Equal elements share the gradient evenly."""
    x, *axes = op.inputs
    groups, g = op.outputs[1], widen(densify(g))
    axis = _only_axis(axes[0]) % rank(x) if axes else 0
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(groups), groups, tf.size(groups))
    along_axis = joined([-1], ones(rank(x) - axis - 1))
    equals = tf.reshape(tf.cast(tf.gather(sizes, groups), g.dtype), along_axis)
    gradient = narrow(tf.gather(g, groups, axis=axis) / equals, x.dtype)
    return [shaped_like(gradient, x), *(None for _ in axes)]


@rule("ListDiff")
def list_difference(op: tf.Operation, g: Gradient, _: tf.Tensor) -> list[Gradient | None]:
    """Stock has no rule."""
    return [add_along_axis(densify(g), op.outputs[1], dimensions(op.inputs[0]), 0), None]


@rule("StatelessShuffle")
def shuffle(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Stock has no rule."""
    x, key, counter, algorithm = op.inputs
    shape = dimensions(x)
    count = product(shape[:1])
    order = _ops.StatelessShuffle(value=tf.range(count), key=key, counter=counter, alg=algorithm)
    inverse = tf.math.invert_permutation(order)
    gradient = tf.gather(reshape(densify(g), [count, product(shape[1:])]), inverse)
    return [reshape(gradient, shape), None, None, None]


def _only_axis(axes: tf.Tensor) -> int | tf.Tensor:
    """The axis in a vector of at most one; an empty vector means 0."""
    axes = integers(axes)
    return sum(axes) if isinstance(axes, list) else tf.reduce_sum(axes)
