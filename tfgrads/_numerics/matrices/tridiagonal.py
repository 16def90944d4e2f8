"""Some eigenpairs of a Hermitian tridiagonal matrix, differentiated through the dense matrix."""

from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._numerics.matrices.algebra import as_column, as_row, diagonal, like, outer, size
from tfgrads._numerics.matrices.eigenvectors import hermitian_pullback, into_lower


def pullback(
    alpha: tf.Tensor, beta: tf.Tensor, found: Tensors, upstream: Tensors, first: Any
) -> Tensors:
    """The gradients of the diagonal α and of the diagonal β above it.

    `found` holds neighbouring eigenvalues, from the `first` on, and perhaps their vectors. Without
    `first` they are known by their values.
    """
    below = tf.pad(tf.linalg.diag(tf.math.conj(beta)), [[1, 0], [0, 1]])
    matrix = tf.linalg.diag(alpha) + below
    w, v = tf.linalg.eigh(matrix)
    n, places = size(w), tf.range(size(found[0]))
    if first is None:
        runs = tf.gather(tf.math.real(w), as_column(tf.range(n - size(found[0]) + 1)) + places)
        first = tf.argmin(tf.reduce_sum(tf.abs(runs - found[0]), 1))
    chosen = tf.equal(as_column(places + tf.cast(first, tf.int32)), tf.range(n))
    spread = lambda x: tf.matmul(like(x, v), like(chosen, v))
    g_w = spread(as_row(upstream[0]))[0]
    if len(found) == 1:
        g = into_lower(outer(v * g_w, v))
    else:  # The vectors that were found have signs of their own.
        v = tf.where(tf.reduce_any(chosen, 0), spread(found[1]), v)
        g = hermitian_pullback(matrix, w, v, g_w, spread(upstream[1]))
    return [like(tf.math.real(diagonal(g)), alpha), tf.math.conj(diagonal(g[1:, :-1]))]
