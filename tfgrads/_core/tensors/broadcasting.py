"""Summing a gradient back to the shape of an operand that was broadcast."""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._internals import static_shape

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
_Shape = tuple[int | None, ...] | None


def unbroadcast(
    g: Gradient, x: tf.Tensor, others: Sequence[tf.Tensor], core_rank: int = 0
) -> Gradient:
    """Sum g, which has the broadcast shape of x and the others, to the shape of x.

    The last `core_rank` axes are never broadcast.
    Static shapes decide wherever they can. With nothing to sum, a sparse g stays sparse.
    """
    shape, *other_shapes = (s and s[: len(s) - core_rank] for s in map(static_shape, (x, *others)))
    plan = static_plan(shape, other_shapes)
    if plan == (0, []):
        return g
    g = tf.convert_to_tensor(g)
    if plan is None:
        target = tf.shape(x)
        axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=target, s1=tf.shape(g))
        return tf.reshape(accumulate(g, axes, keepdims=True), target)
    added, stretched = plan
    if not stretched:
        return accumulate(g, list(range(added)))
    total = accumulate(g, [*range(added), *stretched], keepdims=True)
    return tf.squeeze(total, list(range(added))) if added else total


def accumulate(x: tf.Tensor, axes: Sequence[int] | tf.Tensor, keepdims: bool = False) -> tf.Tensor:
    """A sum that adds half-precision terms in float32."""
    if isinstance(axes, list) and len(axes) == 1:
        axes = axes[0]  # Eagerly, converting a list takes longer than a small sum.
    return narrow(tf.raw_ops.Sum(input=widen(x), axis=axes, keep_dims=keepdims), x.dtype)


def static_plan(shape: _Shape, others: list[_Shape]) -> tuple[int, list[int]] | None:
    """How many axes broadcasting added and which it stretched; None if only run time can tell."""
    ranked = [other for other in others if other]
    if None in others or (shape is None and ranked):
        return None
    if shape is None or not ranked:
        return 0, []
    added = max(0, max(map(len, ranked)) - len(shape))
    stretched = []
    for axis, size in enumerate(shape):
        from_end = len(shape) - axis
        if size in (1, None) and any(len(o) >= from_end and o[-from_end] != 1 for o in ranked):
            if size is None:
                return None
            stretched.append(added + axis)
    return added, stretched


def may_broadcast(*shapes: tf.TensorShape) -> bool:
    try:
        functools.reduce(tf.broadcast_static_shape, shapes)
    except ValueError:
        return False
    return True


def may_broadcast_to(shape: tf.TensorShape, target: tf.TensorShape) -> bool:
    """False only if it is known not to."""
    if shape.rank is None or target.rank is None:
        return True
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return shape.rank <= target.rank and all(m in (1, None, n) or n is None for m, n in sizes)


def have_one_static_shape(x: tf.Tensor, y: tf.Tensor) -> bool:
    shape = static_shape(x)
    return shape is not None and None not in shape and shape == static_shape(y)


def is_broadcast_against(x: tf.Tensor, other: tf.Tensor) -> bool:
    """Whether x is known to be broadcast along an axis of the other tensor."""
    small, large = static_shape(x), static_shape(other)
    if small is None or large is None:
        return False
    sizes = itertools.zip_longest(reversed(small), reversed(large), fillvalue=1)
    return any(size == 1 and full != 1 for size, full in sizes)
