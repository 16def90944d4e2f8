"""Small operations on the vectors that solvers iterate on."""

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.selection import finite_part, keep_where


def limits(x: tf.Tensor) -> tuple[float, float, float]:
    """The rounding unit, the smallest normal number and the largest number of x's dtype."""
    info = np.finfo(x.dtype.as_numpy_dtype)
    return float(info.eps), float(info.tiny), float(info.max)


def max_norm(x: tf.Tensor) -> tf.Tensor:
    """The largest magnitude in x, which may be empty. A NaN may go unnoticed."""
    peak = tf.reduce_max(tf.abs(x))
    return peak if x.shape.num_elements() else tf.maximum(peak, tf.zeros_like(peak))


def all_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(x))


def dot(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Along the last axis, so for a matrix and a vector too. XLA fuses it, unlike a matmul."""
    return tf.reduce_sum(x * y, -1)


def length(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(dot(x, x))


def uneven(like: tf.Tensor, stride: float = 0.6180339887498949) -> tf.Tensor:
    """A fixed vector in (0, 1] without a pattern that a problem's symmetry could cancel."""
    steps = tf.cast(tf.range(tf.size(like)), tf.float64) * stride
    return tf.cast(1 - (steps - tf.floor(steps)), like.dtype)


def units(x: tf.Tensor) -> tf.Tensor:
    """The size of each entry, and for a zero that of the largest, or else 1."""
    size = finite_part(tf.abs(x))
    return tf.where(size > 0, size, keep_where(max_norm(size) > 0, max_norm(size), 1))


def least_units(x: tf.Tensor) -> tf.Tensor:
    """`units`, where a zero gets the size of the smallest entry that has one."""
    size = units(x)
    return tf.where(tf.equal(x, 0), tf.reduce_min(size), size)
