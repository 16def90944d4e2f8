"""The derivatives of the determinant and of its logarithm, at any rank and any scale.

Both come from one inverse in double precision, by the first way that suits the whole batch:

1. A factorization that never raises, if every member turns out to be well conditioned.
2. The inversion kernel, on the equilibrated matrix. It raises at a zero pivot.
3. `eliminate`, if a member is near enough to singular for that to happen.
"""

from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.batched import attach_batched
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import epsilon, in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.matrices.algebra import (
    MATRIX_AXES,
    adjoint,
    as_column,
    as_row,
    divided,
    dot,
    inner,
    like,
    outer,
    per_matrix,
    plus_diagonal,
    scale_of,
    size,
    transpose,
)
from tfgrads._numerics.matrices.elimination import eliminate
from tfgrads._numerics.matrices.members import is_sound, or_identity, or_nan, sparing

# The condition numbers, roughly, up to which the inversion kernel serves. Cofactors allow less:
# they multiply its result by another kernel's determinant, and the two round differently.
_FOR_AN_INVERSE, _FOR_COFACTORS = 2.0**39, 2.0**24


class Equilibrated:
    """A = diag(rows) · matrix · diag(columns), in double precision, or I where A is not finite."""

    def __init__(self, a: tf.Tensor) -> None:
        self.is_sound = is_sound(a)
        a = in_double(or_identity(self.is_sound, a))
        self.rows = scale_of(a, -1)
        a = divided(a, self.rows)
        self.columns = scale_of(a, -2)
        self.matrix = divided(a, self.columns)

    def cofactors(self, log_factor: tf.Tensor, of_matrix: tf.Tensor) -> tf.Tensor:
        """A's cofactors, given the matrix's as exp(log_factor) · of_matrix."""
        logs = tf.math.log(self.rows)
        total = tf.reduce_sum(logs + transpose(tf.math.log(self.columns)), -2, keepdims=True)
        factor = tf.exp(per_matrix(log_factor) + (total - logs))
        return divided(of_matrix, self.columns) * like(or_nan(self.is_sound, factor), of_matrix)


def inverse_adjoint(a: tf.Tensor, is_singular: tf.Tensor) -> Tensors:
    """A⁻ᴴ, or (A⁺)ᴴ for a member marked as singular. If A is complex, det(A)'s sign too."""

    def compute(a: tf.Tensor, marks: tf.Tensor) -> Tensors:
        is_complex, marked = a.dtype.is_complex, as_column(marks > like(0, marks))
        quickly = lambda y: [y, tf.linalg.slogdet(in_double(a))[0]] if is_complex else [y]
        return _quick_inverse(a, quickly, lambda: _careful_inverse(a, marked)[: 1 + is_complex])

    def pullback(known: Tensors, upstream: Tensors) -> list[tf.Tensor | None]:
        y, g = known[2], upstream[0]
        gradient = sparing(lambda y: -dot(outer(y, g), y), [y], [g])
        if a.dtype.is_complex:
            turn = per_matrix(sign_pullback(known[3], upstream[1]))
            gradient += sparing(lambda y: turn * y, [y], [turn])
        return [gradient, None]

    marks = tf.cast(is_singular, a.dtype.real_dtype)
    return attach_batched(compute, [a, marks], pullback, reads_outputs=True)


def sign_pullback(sign: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """The gradient in log det(A), of which the sign is exp(i Im ·)."""
    turn = tf.math.imag(tf.math.conj(sign) * g)
    return tf.complex(tf.zeros_like(turn), turn)


def cofactors(a: tf.Tensor) -> tf.Tensor:
    """det(A) A⁻ᵀ, and its limit at a singular A.

    The product is accurate however ill-conditioned A is, if both factors come from one
    rank-revealing decomposition (Stewart, 1998, "On the adjugate matrix").
    """

    def compute(a: tf.Tensor) -> Tensors:
        def times_determinant(inverse: tf.Tensor) -> Tensors:
            sign, log_size = tf.linalg.slogdet(in_double(a))
            # In two halves, for the determinant may be out of range where its cofactors are not.
            half = per_matrix(tf.exp(log_size * like(0.5, log_size)))
            return [tf.math.conj(inverse) * half * (per_matrix(sign) * half)]

        return _quick_inverse(a, times_determinant, lambda: [_careful_cofactors(a)])

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        along = lambda a: tf.math.conj(_cofactors_along(a, tf.math.conj(upstream[0])))
        return [sparing(along, known, upstream)]

    return attach_batched(compute, [a], pullback)[0]


def _quick_inverse(
    a: tf.Tensor, finish: Callable[[tf.Tensor], Tensors], otherwise: Callable[[], Tensors]
) -> Tensors:
    """`finish(A⁻ᴴ)` if every member is well conditioned, and else `otherwise()`, in A's dtype."""
    with _internals.unchecked():  # A singular member's results need not be finite.
        solve = _by_reflections if a.dtype.real_dtype == tf.float64 else _by_normal_equations
        inverse, is_accurate = solve(in_double(a))
    results = either(tf.reduce_all(is_accurate), lambda: finish(inverse), otherwise)
    results[0].set_shape(a.shape)
    return [like(x, a) for x in results]


def _by_reflections(a: tf.Tensor) -> Tensors:
    """A⁻ᴴ, and whether its relative error, about ε ‖A‖ ‖A⁻¹‖ / √n, is at most 6e-11."""
    q, r = tf.linalg.qr(a)
    inverse = tf.linalg.triangular_solve(r, adjoint(q), lower=False)
    # The floor turns away scales at which the squares inside QR underflow.
    first, second = (x + like(2.0**-512, x) for x in map(_squared_norm, (a, inverse)))
    return adjoint(inverse), first * second <= like(size(a), first) * like(2.0**36, first)


def _by_normal_equations(a: tf.Tensor) -> Tensors:
    """A⁻ᴴ ≈ L⁻ᴴ L⁻¹ A for L Lᴴ = A Aᴴ + τ, and whether that suffices for single precision.

    The shift τ outweighs the rounding, so L always exists. It costs a relative error of at most
    Σ τ / (s² + τ) over A's singular values, which equals n − ‖L⁻¹ A‖².
    """
    total = _squared_norm(a)
    shift = total * like(16 * epsilon(a.dtype), total) + like(2.0**-512, total)
    root = tf.linalg.cholesky(plus_diagonal(outer(a, a), like(as_column(shift), a)))
    half = tf.linalg.triangular_solve(root, a)
    bias = like(size(a), total) - _squared_norm(half)
    return tf.linalg.triangular_solve(root, half, adjoint=True), bias < like(2e-5, bias)


def _squared_norm(a: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.math.real(tf.math.conj(a) * a), MATRIX_AXES)


def _careful_inverse(a: tf.Tensor, is_singular: tf.Tensor) -> Tensors:
    """A⁻ᴴ and the sign of det(A)."""
    scaled = Equilibrated(a)
    sign, _, is_regular = _probe(scaled.matrix, _FOR_AN_INVERSE)
    unscaled = lambda x: divided(divided(x, scaled.rows), scaled.columns)
    regular = lambda: unscaled(adjoint(tf.linalg.inv(scaled.matrix)))
    inverse = either(is_regular, regular, lambda: _pseudoinverse(scaled, is_singular))
    return [or_nan(scaled.is_sound, inverse), sign]


def _careful_cofactors(a: tf.Tensor) -> tf.Tensor:
    scaled = Equilibrated(a)
    sign, log_size, is_regular = _probe(scaled.matrix, _FOR_COFACTORS)
    regular = lambda: (log_size, per_matrix(sign) * tf.linalg.inv(scaled.matrix))
    log_factor, adjugate = either(is_regular, regular, lambda: _adjugate(scaled.matrix))
    return scaled.cofactors(log_factor, transpose(shaped_like(adjugate, a)))


def _probe(a: tf.Tensor, condition: float) -> Tensors:
    """The sign and logarithm of det(A), and whether every member is better conditioned than this.

    It is, if changing each entry by 1 / condition, in no special pattern, hardly moves det(A).
    """
    index = tf.cast(tf.range(size(a)) + 1, tf.float64)
    nudge = as_column(tf.sin(index * index) * like(0.25 / condition, index)) * tf.cos(index)
    with _internals.unchecked():  # A singular member's logarithm is −∞.
        sign, log_size = tf.linalg.slogdet(a)
        _, nudged = tf.linalg.slogdet(a * like(nudge + like(1, nudge), a))
        log_size = tf.math.real(log_size)
        is_stable = tf.abs(tf.math.real(nudged) - log_size) < like(0.125, log_size)
        return sign, keep_where(is_stable, log_size), tf.reduce_all(is_stable)


def _diagonalized(a: tf.Tensor) -> Tensors:
    """P, d, Q and ±1, with P A Q = diag(d) and det(A) = ± Π d."""
    left, pivots, right = eliminate(tf.stop_gradient(a))
    both = tf.stack([left, right])
    p, q = tf.unstack(tf.linalg.inv(both), 2)
    sign = tf.reduce_prod(tf.linalg.slogdet(both)[0], 0)
    return [tf.stop_gradient(x) for x in (p, pivots, q, sign)]


def _polar(x: tf.Tensor) -> Tensors:
    """The length, or 1 in place of 0, and the phase, which is 0 for 0."""
    length = tf.abs(x)
    length = tf.where(length > like(0, length), length, like(1, length))
    return length, divided(x, length)


def _adjugate(a: tf.Tensor) -> Tensors:
    """c and M, with adj(A) = exp(c) M. Nothing is divided by the last pivot, which may be 0."""
    p, pivots, q, sign = _diagonalized(a)
    lengths, phases = _polar(pivots[..., :-1])
    ratios = divided(pivots[..., -1:], lengths) * tf.math.conj(phases)
    weights = tf.concat([ratios, tf.ones_like(pivots[..., -1:])], -1)
    weights *= as_column(sign * tf.reduce_prod(phases, -1))
    return tf.reduce_sum(tf.math.log(lengths), -1), dot(q * as_row(weights), p)


def _pseudoinverse(scaled: Equilibrated, is_singular: tf.Tensor) -> tf.Tensor:
    """(A⁺)ᴴ. In a member marked as singular, pivots of the size of rounding errors count as 0."""
    p, pivots, q, _ = _diagonalized(scaled.matrix)
    p, q = divided(p, transpose(scaled.rows)), divided(q, transpose(scaled.columns))
    lengths, phases = _polar(pivots)
    noise = like(size(p), lengths) * like(epsilon(p.dtype), lengths)
    is_null = tf.equal(phases, like(0, phases)) | (is_singular & (lengths < noise))
    weights = tf.where(is_null, like(0, p), divided(tf.math.conj(phases), lengths))

    def projected(vectors: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """x less its part along the null vectors, which are the last columns of `vectors`."""
        basis = tf.linalg.qr(tf.reverse(vectors, [-1]))[0] * as_row(like(is_null[..., ::-1], x))
        return x - dot(basis, inner(basis, x))

    return outer(projected(adjoint(p), adjoint(p)), projected(q, q * as_row(weights)))


def _cofactors_along(a: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
    """The derivative of the cofactors along E: det(A) (tr(A⁻¹E) A⁻¹ − A⁻¹ E A⁻¹)ᵀ.

    Near a singular A its terms cancel. But it is a cubic in z at A + z R, for any R of rank 3, so
    four values of z give it exactly. With an R that makes the three smallest pivots as large as the
    fourth smallest, nothing cancels in the determinant's first four derivatives.
    """
    scaled = Equilibrated(a)
    p, pivots, q, sign = _diagonalized(scaled.matrix)
    is_small = tf.range(size(a)) >= size(a) - 3
    floor = like(epsilon(pivots.dtype), scaled.rows)
    lengths = tf.maximum(tf.abs(pivots), floor)
    pivots = tf.where(is_small | (lengths > floor), pivots, like(floor, pivots))
    fourth = tf.reduce_min(tf.where(is_small, like(2, lengths), lengths), -1, keepdims=True)
    lift = tf.maximum(fourth, tf.reduce_max(lengths * like(is_small, lengths), -1, keepdims=True))
    nodes = tf.constant([2, -2, 4, -4], tf.float64)
    weights = tf.constant([2 / 3, 2 / 3, -1 / 6, -1 / 6], tf.float64)
    lifted = as_row(pivots) + like(as_column(nodes) * as_row(lift * like(is_small, lift)), pivots)
    lengths, phases = _polar(lifted)
    logs = tf.reduce_sum(tf.math.log(lengths), -1)
    log_factor = tf.reduce_max(logs, -1)
    shares = like(weights * tf.exp(logs - as_column(log_factor)), p) * tf.reduce_prod(phases, -1)
    reciprocals = divided(tf.math.conj(phases), lengths)

    def at_nodes(x: tf.Tensor) -> tf.Tensor:
        return as_column(reciprocals) * tf.expand_dims(dot(p, dot(x, q)), -3)

    # The step's value is 0. It is there to carry the derivatives in A.
    step = at_nodes(scaled.matrix - tf.stop_gradient(scaled.matrix))
    determinant, inverse = _near_identity(plus_diagonal(step, like(1, step)))
    moved = dot(inverse, at_nodes(divided(divided(in_double(e), scaled.rows), scaled.columns)))
    terms = dot(plus_diagonal(-moved, as_column(tf.linalg.trace(moved))), inverse)
    terms *= per_matrix(as_column(sign) * shares * determinant) * as_row(reciprocals)
    adjugate = dot(q, dot(tf.reduce_sum(terms, -3), p))
    return like(scaled.cofactors(log_factor, transpose(adjugate)), a)


def _near_identity(a: tf.Tensor) -> Tensors:
    """det(A) and A⁻¹ with the textbook derivatives, which need no care at A = I."""

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        (_, determinant, inverse), (g, g_inverse) = known, upstream
        scaling = per_matrix(g * tf.math.conj(determinant)) * adjoint(inverse)
        return [scaling - inner(inverse, outer(g_inverse, inverse))]

    compute = lambda a: [tf.linalg.det(a), tf.linalg.inv(a)]
    return attach_batched(compute, [a], pullback, reads_outputs=True)
