"""Shape arithmetic that is done in Python wherever the sizes are known, and in ops elsewhere."""

import math
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfgrads._internals import EagerTensor, static_shape

Size: TypeAlias = int | tf.Tensor
# A list of sizes, or one int32 vector where even the rank is unknown.
Dimensions: TypeAlias = list[Size] | tf.Tensor


def dimensions(x: tf.Tensor) -> Dimensions:
    shape = static_shape(x)
    if shape is None:
        return tf.shape(x, tf.int32)
    if None not in shape:
        return list(shape)
    measured = tf.unstack(tf.shape(x, tf.int32), len(shape))
    return [late if size is None else size for size, late in zip(shape, measured, strict=True)]


def sizes_of(x: tf.Tensor, rank: int) -> list[Size]:
    """`dimensions` as a list, for an x that must have this rank."""
    sizes = dimensions(x)
    return sizes if isinstance(sizes, list) else tf.unstack(sizes, rank)


def rank(x: tf.Tensor) -> Size:
    shape = static_shape(x)
    return tf.rank(x) if shape is None else len(shape)


def between(sizes: Dimensions, start: Size | None, stop: Size | None) -> Dimensions:
    """`sizes[start:stop]`, for bounds that may be tensors."""
    if tf.is_tensor(start) or tf.is_tensor(stop):
        sizes = tf.convert_to_tensor(sizes, tf.int32)
    return sizes[start:stop]


def product(sizes: Dimensions) -> Size:
    if not isinstance(sizes, list):
        return tf.reduce_prod(sizes)
    return math.prod(sizes[1:], start=sizes[0]) if sizes else 1


def joined(*parts: Dimensions) -> Dimensions:
    if all(isinstance(part, list) for part in parts):
        return [size for part in parts for size in part]
    return tf.concat([tf.convert_to_tensor(part, tf.int32) for part in parts], 0)


def ones(count: Size) -> Dimensions:
    """As many axes of size 1, and none for a negative count."""
    return [1] * count if isinstance(count, int) else tf.ones([tf.maximum(count, 0)], tf.int32)


def are_known(*sizes: Any) -> bool:
    """Whether these sizes, or lists of sizes, are all Python integers."""
    return all(are_known(*s) if isinstance(s, list) else isinstance(s, int) for s in sizes)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def integers(x: tf.Tensor) -> Any:
    """An op's axis, permutation or bounds: as Python integers if known, else as an int32 tensor."""
    value = x.numpy() if isinstance(x, EagerTensor) else tf.get_static_value(x)
    return tf.cast(x, tf.int32) if value is None else value.tolist()


def reshape(x: tf.Tensor, sizes: Dimensions) -> tf.Tensor:
    """`tf.reshape`, which makes no op where x is known to have these sizes."""
    if not are_known(sizes):
        return tf.reshape(x, sizes)
    if static_shape(x) == tuple(sizes):
        return x
    # An eager op takes a list by a slow path.
    shape = np.array(sizes, np.int64) if tf.executing_eagerly() else sizes
    return tf.raw_ops.Reshape(tensor=x, shape=shape)


def swap_middle_axes(x: tf.Tensor, sizes: list[Size]) -> tf.Tensor:
    """Read x as a tensor of these four sizes, and exchange its second and third axes."""
    first, second, third, fourth = sizes
    if is_one(second):
        return reshape(x, [first, third, second, fourth])
    return tf.raw_ops.Transpose(x=reshape(x, sizes), perm=[0, 2, 1, 3])


def along_axis(x: tf.Tensor, axis: Size) -> tf.Tensor:
    """x with the axes before `axis` merged into one, and those after it too."""
    shape, axis = dimensions(x), axis % rank(x)
    spans = (0, axis), (axis, axis + 1), (axis + 1, None)
    return reshape(x, [product(between(shape, *span)) for span in spans])


def align_with(leading: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Append axes of size 1 to a tensor that spans the first axes of x."""
    return reshape(leading, joined(dimensions(leading), ones(rank(x) - rank(leading))))


def stretched(g: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """g broadcast to the shape of `like`, which makes no op where it is known to have it."""
    shape = static_shape(like)
    if shape is not None and None not in shape and shape == static_shape(g):
        return g
    return shaped_like(tf.raw_ops.BroadcastTo(input=g, shape=tf.shape(like)), like)


def shaped_like(gradient: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Tell a graph that the gradient has x's shape, where it cannot infer that."""
    if not isinstance(gradient, EagerTensor):
        gradient.set_shape(x.shape)
    return gradient


def folded(x: tf.Tensor) -> tf.Tensor:
    """x with its first two axes merged."""
    first, second, *rest = dimensions(x)
    return reshape(x, [first * second, *rest])


def assumed_size(x: tf.Tensor) -> int:
    """For an estimate of cost: its number of elements, with 1,024 along an axis of unknown size."""
    sizes = [None] if x.shape.rank is None else x.shape.as_list()
    return math.prod(1024 if n is None else n for n in sizes)
