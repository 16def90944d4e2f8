"""The vocabulary of the matrix formulas. All of it works where even the rank is unknown."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops.bounds import Known, Origin
from tfgrads._core.rules.provenance import assume
from tfgrads._core.tensors.dimensions import Size, are_known
from tfgrads._internals import static_shape

MATRIX_AXES = (-2, -1)

dot = tf.matmul
transpose = tf.linalg.matrix_transpose
diagonal = tf.linalg.diag_part
with_diagonal = tf.linalg.set_diag


def size(a: tf.Tensor, axis: int = -1) -> Size:
    shape = static_shape(a)
    known = shape[axis] if shape else None
    return tf.shape(a, tf.int32)[axis] if known is None else known


def smaller(m: Size, n: Size) -> Size:
    return min(m, n) if isinstance(m, int) and isinstance(n, int) else tf.minimum(m, n)


def is_wide(a: tf.Tensor) -> bool:
    """Whether A is known to have more columns than rows."""
    m, n = size(a, -2), size(a)
    return are_known(m, n) and m < n


def like(x: Any, other: tf.Tensor) -> tf.Tensor:
    """A tensor or number in the other's dtype. A complex x gives a real dtype its real part."""
    if not tf.is_tensor(x):
        return tf.constant(x, other.dtype)
    if x.dtype.is_complex and not other.dtype.is_complex:
        x = tf.math.real(x)
    return tf.cast(x, other.dtype)


def adjoint(a: tf.Tensor) -> tf.Tensor:
    return transpose(a, conjugate=True)


def inner(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Aᴴ B."""
    return tf.matmul(a, b, adjoint_a=True)


def outer(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """A Bᴴ."""
    return tf.matmul(a, b, adjoint_b=True)


def into_bases(u: tf.Tensor, a: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    """Uᴴ A V."""
    return inner(u, dot(a, v))


def from_bases(u: tf.Tensor, a: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    """U A Vᴴ."""
    return dot(u, outer(a, v))


def hermitian_part(a: tf.Tensor) -> tf.Tensor:
    return (a + adjoint(a)) * like(0.5, a)


def skew_part(a: tf.Tensor) -> tf.Tensor:
    return (a - adjoint(a)) * like(0.5, a)


def lower(a: tf.Tensor) -> tf.Tensor:
    return tf.linalg.band_part(a, -1, 0)


def upper(a: tf.Tensor) -> tf.Tensor:
    return tf.linalg.band_part(a, 0, -1)


def lower_half(a: tf.Tensor) -> tf.Tensor:
    """The lower triangle, with half of the diagonal."""
    weights = assume(1 - identity_like(a) / 2, Known(Origin.CONSTANT, 0.5, 1))
    return lower(a * weights)


def plus_diagonal(a: tf.Tensor, entries: tf.Tensor) -> tf.Tensor:
    return with_diagonal(a, diagonal(a) + entries)


def identity_like(a: tf.Tensor) -> tf.Tensor:
    """One identity in the shape of a's matrices, with no batch axes."""
    rows, columns = size(a, -2), size(a, -1)
    return tf.one_hot(tf.range(rows), columns, dtype=a.dtype)


def as_row(x: tf.Tensor) -> tf.Tensor:
    """A vector that scales a matrix's columns."""
    return tf.expand_dims(x, -2)


def as_column(x: tf.Tensor) -> tf.Tensor:
    """A vector that scales a matrix's rows."""
    return tf.expand_dims(x, -1)


def per_matrix(x: tf.Tensor) -> tf.Tensor:
    """A number for each matrix, ready to broadcast against them."""
    return as_column(as_column(x))


def scale_of(a: tf.Tensor, axes: int | tuple[int, ...] = MATRIX_AXES) -> tf.Tensor:
    """A constant power of two near the largest entry, or 1 for zeros. Dividing by it is exact."""
    largest = tf.reduce_max(tf.abs(tf.stop_gradient(a)), axes, keepdims=True)
    largest = tf.where(largest > like(0, largest), largest, like(1, largest))
    exponent = tf.floor(tf.math.log(largest) * like(1 / np.log(2), largest))
    limit = np.finfo(largest.dtype.as_numpy_dtype).maxexp - 2
    return tf.stop_gradient(tf.pow(like(2, largest), tf.clip_by_value(exponent, -limit, limit)))


def divided(a: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """a / real. A complex division would square the divisor, which can overflow."""
    return a * like(tf.math.reciprocal(real), a)
