"""The derivative of the matrix square root, in O(n³) time and O(n²) memory."""

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.loops import loop
from tfgrads._core.tensors.precision import epsilon, in_double
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import adjoint, divided, dot, inner, like, outer, size
from tfgrads._numerics.matrices.implicit import LinearSystem
from tfgrads._numerics.matrices.members import or_identity, or_nan

_MOST_DOUBLINGS = 60


def solve_adjoint_sylvester(r: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """X with Rᴴ X + X Rᴴ = G, for a principal square root R. It is NaN if R is singular."""
    system = LinearSystem(
        solve=lambda known, b: [_solve(known[0], b[0])],
        solve_adjoint=lambda known, c: [adjoint(_solve(known[0], adjoint(c[0])))],
        slope=lambda _, x, y: [-(outer(y[0], x[0]) + inner(x[0], y[0]))],
    )
    return system.adjoint.solution([r], lambda: [r], [g])[0]


def is_regular(r: tf.Tensor) -> tf.Tensor:
    """For each member, as [..., 1, 1], whether it is finite and has no zero pivot."""
    return algebra.per_matrix(tf.math.is_finite(tf.math.real(tf.linalg.slogdet(r)[1])))


def _solve(r: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """R X + X R = B by the squared Smith iteration (Smith, 1968), in double precision.

    R's eigenvalues lie in the right half plane, so those of C = (R + p)⁻¹ (R − p) lie in the unit
    disc, and X = Σ Cᵏ X₀ Cᵏ. Each step doubles the terms. With p their geometric mean, the steps
    number about log₂(20 √cond R), and the relative error is about ε √cond R for a normal R.
    """
    regular = is_regular(r)
    root = in_double(or_identity(regular, r))
    log_size = tf.math.real(tf.linalg.slogdet(tf.stop_gradient(root))[1])
    order = like(tf.maximum(size(r), 1), log_size)
    shift = algebra.per_matrix(tf.exp(log_size / order))
    # An eigenvalue on the positive imaginary axis never converges, so turn R a little clockwise.
    turn = like(1 - 1j * max(16 * epsilon(r.dtype), 1e-9) if r.dtype.is_complex else 1, root)
    eye = algebra.identity_like(root)
    half = tf.linalg.inv(divided(root, shift) * turn + eye)
    start = dot(half, dot(divided(in_double(b), shift), half)) * (turn + turn)
    tolerance = like(epsilon(r.dtype) ** 0.5 / 4, shift)

    def length(c: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.reduce_sum(tf.abs(c), -1, keepdims=True), algebra.MATRIX_AXES, True)

    def goes_on(k: tf.Tensor, c: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return (k < _MOST_DOUBLINGS) & tf.reduce_any(length(c) > tolerance)

    def doubled(k: tf.Tensor, c: tf.Tensor, x: tf.Tensor) -> Tensors:
        return k + 1, dot(c, c), x + dot(c, dot(x, c))

    _, c, x = loop(goes_on, doubled, tf.constant(0), eye - half - half, start)
    return or_nan(regular & (length(c) <= tolerance), like(x, b))
