"""One-sided Jacobi rotations (Hestenes, 1958), which stand in for XLA's own solvers.

Those stop at a residual of 1e-6 in any precision, and fail on complex matrices. These run in double
precision until all columns are orthogonal to a few ε, in the parallel order of a round robin.
"""

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.loops import loop
from tfgrads._core.tensors.precision import epsilon, in_double
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import dot, like, plus_diagonal, size, transpose

_MOST_SWEEPS = 40


def eigh(a: tf.Tensor) -> Tensors:
    """Rising w and V, for Hermitian matrices [batch, n, n] with entries of about 1 or less."""
    wide = in_double(a)
    bound = tf.reduce_max(tf.reduce_sum(tf.abs(wide), -1), -1, keepdims=True)
    # Made positive definite, its right singular vectors are its eigenvectors.
    v = _rotations(plus_diagonal(wide, like(bound * like(1.25, bound), wide)), epsilon(a.dtype))
    w = tf.math.real(tf.reduce_sum(tf.math.conj(v) * dot(wide, v), -2))
    order = tf.argsort(w)
    w, v = tf.gather(w, order, batch_dims=1), tf.gather(v, order, axis=2, batch_dims=1)
    return tf.cast(w, a.dtype.real_dtype), like(v, a)


def svd(a: tf.Tensor) -> Tensors:
    """Falling s, U and V, for matrices [batch, m, n] with entries of about 1 or less."""
    wide = in_double(a)
    v = _rotations(wide, epsilon(a.dtype))
    lengths = tf.sqrt(tf.reduce_sum(tf.square(tf.abs(dot(wide, v))), -2))
    s, order = tf.math.top_k(lengths, algebra.smaller(size(a, -2), size(a)))
    v = tf.gather(v, order, axis=2, batch_dims=1)
    q, r = tf.linalg.qr(dot(wide, v))  # This also finds directions for columns of length 0.
    is_negative = tf.math.real(algebra.diagonal(r)) < like(0, s)
    u = tf.where(algebra.as_row(is_negative), -q, q)
    return tf.cast(s, a.dtype.real_dtype), like(u, a), like(v, a)


def _rotations(a: tf.Tensor, precision: float) -> tf.Tensor:
    """A unitary V that makes the columns of A V orthogonal."""
    m, n = size(a, -2), size(a)
    half = (n + 1) // 2
    rounds = tf.maximum(2 * half - 1, 1)
    tolerance = (tf.sqrt(tf.cast(m, tf.float64)) + 1) * tf.constant(precision, tf.float64)
    eye = tf.one_hot(tf.range(n), n, dtype=a.dtype) + tf.zeros_like(a[..., :1, :1])
    # Row i holds column i of A V, then that of V. Rows turn in pairs, so zeros make the count even.
    start = tf.pad(tf.concat([transpose(a), eye], -1), [[0, 0], [0, 2 * half - n], [0, 0]])

    def goes_on(step: tf.Tensor, quiet: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        is_mid_sweep = tf.not_equal(step % rounds, 0)
        return is_mid_sweep | ((quiet < rounds) & (step < _MOST_SWEEPS * rounds))

    def turned(step: tf.Tensor, quiet: tf.Tensor, rows: tf.Tensor) -> Tensors:
        p, q = rows[:, :half], tf.reverse(rows[:, half:], [1])
        cosine, sine, overlap = _rotation(p[..., :m], q[..., :m], tolerance / 8)
        p, q = cosine * p - tf.math.conj(sine) * q, sine * p + cosine * q
        rows = tf.concat([p[:, :1], q[:, :1], p[:, 1:], tf.reverse(q[:, 1:], [1])], 1)
        rows.set_shape(start.shape)
        return step + 1, tf.where(tf.reduce_any(overlap > tolerance), 0, quiet + 1), rows

    rows = loop(goes_on, turned, tf.constant(0), tf.constant(0), start)[-1]
    return transpose(rows[:, :n, m:])


def _rotation(p: tf.Tensor, q: tf.Tensor, negligible: tf.Tensor) -> Tensors:
    """The cosine and sine that make two rows orthogonal, and the cosine of their present angle."""
    product = lambda x, y: tf.reduce_sum(tf.math.conj(x) * y, -1, keepdims=True)
    pp, qq, pq = tf.math.real(product(p, p)), tf.math.real(product(q, q)), product(p, q)
    zero, one = like(0, pp), like(1, pp)
    counts = tf.minimum(pp, qq) > like(epsilon(tf.float64) ** 4, pp)
    overlap = tf.where(counts, tf.abs(pq) * tf.math.rsqrt(tf.where(counts, pp * qq, one)), zero)
    turns, gap = overlap > negligible, (qq - pp) * like(0.5, pp)
    root = tf.sqrt(tf.square(gap) + tf.square(tf.abs(pq)))
    divisor = tf.where(turns, gap + tf.where(gap < zero, -root, root), one)
    tangent = algebra.divided(pq * like(turns, pq), divisor)
    cosine = like(tf.math.rsqrt(one + tf.square(tf.abs(tangent))), pq)
    return cosine, cosine * tangent, overlap
