"""Gaussian elimination with complete pivoting, for matrices that the kernels might refuse."""

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import loop
from tfgrads._internals import kept_functional
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import as_column, as_row, divided, like, size


def eliminate(a: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """X, d and Y with A = X diag(d) Y, for a finite square A of any rank, in O(n³).

    X and Y are permuted unit triangles with no entry above 1, and in practice well conditioned, so
    the pivots d, which come largest first, reveal the rank (Demmel et al., 1999, section 4).
    """
    n, zero, one = size(a), like(0, a), like(1, a)
    real = a.dtype.real_dtype
    marking = lambda position: tf.one_hot(position, n, dtype=a.dtype)

    def step(k: tf.Tensor, rest: tf.Tensor, free: tf.Tensor, *factors: tf.Tensor) -> tuple:
        merit = tf.abs(rest) + free  # `free` is −1 in the rows and columns of earlier pivots.
        row = as_column(marking(tf.argmax(tf.reduce_max(merit, -1), -1)))
        column = as_row(marking(tf.argmax(tf.reduce_sum(merit * like(row, merit), -2), -1)))
        down = tf.reduce_sum(rest * column, -1, keepdims=True)
        across = tf.reduce_sum(rest * row, -2, keepdims=True)
        pivot = tf.reduce_sum(down * row, algebra.MATRIX_AXES, keepdims=True)
        is_zero = tf.equal(pivot, zero)
        length = tf.abs(tf.where(is_zero, one, pivot))
        phase = tf.where(is_zero, one, pivot / like(length, a))
        x = tf.where(is_zero, row, down / like(length, a) / phase)
        y = tf.where(is_zero, column, divided(across, length) / phase)
        is_spent = tf.not_equal(row + column, zero)
        rest = tf.where(is_spent, zero, rest - x * across)
        free = tf.where(is_spent, tf.constant(-1, real), free)
        left, pivots, right = factors
        place = marking(k)
        grown = left + x * place, pivots + pivot[..., 0] * place, right + as_column(place) * y
        return k + 1, *map(shaped_like, (rest, free, *grown), start)

    zeros = tf.zeros_like(a)
    start = a, tf.zeros_like(a, real), zeros, algebra.diagonal(zeros), zeros
    with kept_functional():
        return tuple(loop(lambda k, *_: k < n, step, tf.constant(0), *start)[-3:])
