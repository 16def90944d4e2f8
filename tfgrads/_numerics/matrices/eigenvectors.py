"""How eigenvectors turn, also where eigenvalues are tied.

Take A V = V Λ with Λ block diagonal, a block for each cluster of ties. Then V is smooth, and turns
by dV = V Ω, where Λ Ω − Ω Λ = −V⁻¹ dA V between clusters and Ω = 0 within them. Λ is diagonal here,
but its derivatives are not. So whatever depends on a cluster only through its span and the sum of
its values is right to any order (Andrew and Tan, 1998; Magnus, 1985, for distinct values).
"""

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.batched import attach_batched
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import dot, from_bases, inner, like, outer, plus_diagonal
from tfgrads._numerics.matrices.implicit import LinearSystem
from tfgrads._numerics.matrices.ties import reciprocal_unless, tied

# Ω Λ − Λ Ω = P between clusters. The constant is 1 / (λⱼ − λᵢ) there, and 0 within them.
_TURNS = LinearSystem(
    solve=lambda gaps, p: [gaps[0] * p[0]],
    solve_adjoint=lambda gaps, c: [tf.math.conj(gaps[0]) * c[0]],
    slope=lambda gaps, x, y: [
        keep_where(tf.equal(gaps[0], 0), outer(y[0], x[0]) - inner(x[0], y[0]))
    ],
)


def hermitian_pullback(
    a: tf.Tensor, w: tf.Tensor, v: tf.Tensor, g_w: tf.Tensor, g_v: tf.Tensor
) -> tf.Tensor:
    """The gradient in the lower triangle of A = V diag(w) Vᴴ."""
    gaps = like(_reciprocal_gaps(tf.math.real(w), v), v)

    def blocks() -> Tensors:
        """A placeholder with the derivatives of Λ = Vᴴ A V, whose value no solver reads."""
        pullback = lambda known, g: [into_lower(from_bases(known[1], g[0], known[1])), None]
        return attach_batched(lambda _, v: [tf.zeros_like(v)], [a, v], pullback)

    [middle] = _TURNS.adjoint.solution([gaps], blocks, [inner(v, g_v)])
    return into_lower(from_bases(v, plus_diagonal(middle, g_w), v))


def general_pullback(
    a: tf.Tensor, w: tf.Tensor, v: tf.Tensor, g_w: tf.Tensor, g_v: tf.Tensor
) -> tf.Tensor:
    """The gradient in A = V diag(w) V⁻¹, where V's columns stay of length 1."""
    turn = inner(v, g_v)
    turn -= inner(v, v) * algebra.as_row(like(tf.math.real(algebra.diagonal(turn)), v))
    blocks = lambda: [tf.linalg.solve(v, dot(like(a, v), v))]
    [middle] = _TURNS.adjoint.solution([_reciprocal_gaps(w, v)], blocks, [turn])
    return like(tf.linalg.solve(v, outer(plus_diagonal(middle, g_w), v), adjoint=True), a)


def into_lower(g: tf.Tensor) -> tf.Tensor:
    """The gradient in the lower triangle that a Hermitian matrix is read from."""
    return algebra.lower_half(g + algebra.adjoint(g))


def _reciprocal_gaps(w: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    return reciprocal_unless(tied(w, v), algebra.as_row(w) - algebra.as_column(w))
