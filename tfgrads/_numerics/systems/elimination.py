"""The inverse of a matrix: by Gauss–Jordan elimination with scaled pivoting, or if large by QR.

Its relative error is about the condition number times the rounding unit (Higham, Accuracy and
Stability of Numerical Algorithms, chapter 14). TensorFlow's own kernels raise an error of their
own at a singular matrix, and under XLA go through a QR factorization that is many times slower.
"""

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import integer, loop
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import dot

_MOST_ROWS_ELIMINATED = 64  # Up to this, elimination is faster than QR in a compiled loop.


def inverse(matrix: tf.Tensor) -> tf.Tensor:
    """Not finite if the matrix is singular. No derivative flows through it."""
    matrix, size = tf.stop_gradient(matrix), matrix.shape[0]
    if size == 1:
        return 1 / matrix
    scales = tf.reduce_max(tf.abs(matrix), 1)
    invert = _eliminated if size is not None and size <= _MOST_ROWS_ELIMINATED else _factorized
    return shaped_like(tf.stop_gradient(invert(matrix / scales[:, None]) / scales), matrix)


def _factorized(matrix: tf.Tensor) -> tf.Tensor:
    """Divides by R's diagonal itself, as XLA's triangular solve may pass over a zero there."""
    q, r = tf.linalg.qr(finite_part(matrix))
    diagonal = tf.linalg.diag_part(r)[:, None]
    unit = tf.linalg.set_diag(finite_part(r / diagonal), tf.ones_like(diagonal[:, 0]))
    return tf.linalg.triangular_solve(unit, tf.transpose(q) / diagonal, lower=False) + 0 * matrix


def _eliminated(matrix: tf.Tensor) -> tf.Tensor:
    size = matrix.shape[0]
    places = tf.range(size)
    unused, one = tf.fill([size], integer(-1)), tf.ones([], matrix.dtype)

    # In place: step k overwrites column k with one of the inverse. No rows are swapped. Instead,
    # `turns` records the step at which each row was the pivot, or −1 until then.
    def eliminate(k: tf.Tensor, work: tf.Tensor, turns: tf.Tensor) -> list[tf.Tensor]:
        column = tf.gather(work, k, axis=1)
        pivot = tf.argmax(tf.where(turns < 0, tf.abs(column), -one), output_type=tf.int32)
        is_pivot, is_column = tf.equal(places, pivot), tf.equal(places, k)
        row = tf.where(is_column, one, tf.gather(work, pivot)) / tf.gather(column, pivot)
        others = tf.where(is_column, 0 * one, work) - column[:, None] * row
        work = shaped_like(tf.where(is_pivot[:, None], row, others), work)
        return [k + 1, work, shaped_like(tf.where(is_pivot, k, turns), turns)]

    _, work, turns = loop(lambda k, *_: k < size, eliminate, integer(0), matrix, unused)
    pivots = tf.argmax(tf.cast(tf.equal(places[:, None], turns), tf.int32), 1)
    return tf.gather(tf.gather(work, pivots), tf.maximum(turns, 0), axis=1)


def condition_number(matrix: tf.Tensor, inverse: tf.Tensor) -> tf.Tensor:
    """The spectral radius of |A⁻¹| |A|, roughly: the least that any scaling of A leaves (Bauer)."""
    matrix, inverse, x = tf.abs(matrix), tf.abs(inverse), tf.ones_like(matrix[0])
    for _ in range(2):
        before = x / tf.reduce_max(x)
        x = dot(inverse, dot(matrix, before))
    return tf.reduce_sum(x) / tf.reduce_sum(before)
