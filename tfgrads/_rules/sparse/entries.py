"""Which stored value goes where."""

import tensorflow as tf

from tfgrads._core.tensors.dimensions import Size, dimensions, product
from tfgrads._core.tensors.precision import narrow, widen


def count(x: tf.Tensor) -> Size:
    """The length of a vector of values, or of a matrix of indices."""
    return dimensions(x)[0]


def size(x: tf.Tensor) -> Size:
    return product(dimensions(x))


def numbers(x: tf.Tensor, first: Size = 0) -> tf.Tensor:
    """A number for each entry. An op that is run on them shows where it puts its values."""
    first = tf.cast(first, tf.int64)
    return tf.range(first, first + tf.cast(count(x), tf.int64))


def cells(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Each entry's place in a flattened array of this shape, whose axes of size 1 are broadcast."""
    shape = tf.cast(shape, tf.int64)
    strides = tf.math.cumprod(shape, exclusive=True, reverse=True) * tf.cast(shape > 1, tf.int64)
    return tf.matmul(tf.cast(indices, tf.int64), strides[:, None])[:, 0]  # Faster than a sum.


def add_at(places: tf.Tensor, values: tf.Tensor, length: Size) -> tf.Tensor:
    """The adjoint of `take`. A negative place is nowhere."""
    return narrow(tf.math.unsorted_segment_sum(widen(values), places, length), values.dtype)
