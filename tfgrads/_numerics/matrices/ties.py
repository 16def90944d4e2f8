"""Which eigenvalues or singular values are equal, for all that the solver can tell."""

import tensorflow as tf

from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import epsilon
from tfgrads._numerics.matrices.algebra import as_column, as_row, like, size


def tied(values: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    """For values [..., n], whether each pair is a tie, as booleans [..., n, n].

    The vectors [..., m, n] show the blocks of a block-diagonal matrix, which are judged apart.
    """
    values, slack = tf.stop_gradient(values), resolution(values, vectors)
    gaps = tf.abs(as_row(values) - as_column(values))
    return gaps <= tf.maximum(as_row(slack), as_column(slack))


def resolution(values: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    """How far rounding may have moved each value: 4 (1 + √n) ε times the largest.

    That covers the spread that the kernels give a repeated value. In double precision it is 64
    times wider, as a margin, and 2¹⁶ times wider under XLA, whose iterations stop early.
    """
    sizes = tf.abs(tf.stop_gradient(values))
    touches = like(tf.not_equal(vectors, like(0, vectors)), sizes)
    by_row = tf.reduce_max(touches * as_row(sizes), -1, keepdims=True)
    reach = tf.reduce_max(touches * by_row, -2)
    margin = 1 if sizes.dtype != tf.float64 else 2**16 if is_compiling() else 64
    growth = tf.sqrt(like(size(values), sizes)) + like(1, sizes)
    return reach * (growth * like(4 * margin * epsilon(sizes.dtype), sizes))


def reciprocal_unless(dropped: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """1 / x, and 0 where it is dropped."""
    x = tf.where(dropped, like(1, x), x)
    if not x.dtype.is_complex:
        return like(~dropped, x) / x
    length = tf.stop_gradient(tf.abs(x))
    shrink = like(tf.math.reciprocal(length), x)  # A complex division squares its divisor.
    return like(~dropped, x) * shrink / (x * shrink)
