"""Shape arithmetic that is done in Python wherever the sizes are known, and in ops elsewhere."""

import math
from typing import Any, TypeAlias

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
    return x if static_shape(x) == tuple(sizes) else tf.raw_ops.Reshape(tensor=x, shape=sizes)


def shaped_like(gradient: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Tell a graph that the gradient has x's shape, where it cannot infer that."""
    if not isinstance(gradient, EagerTensor):
        gradient.set_shape(x.shape)
    return gradient
