"""How singular vectors turn, also where singular values are tied or zero.

As for eigenvectors, Σ = Uᴴ A V has a block for each cluster, and dU = U Ωᵤ + Dᵤ with Dᵤ outside U's
span; likewise V. With P = Uᴴ dA V, the sum and the difference of the turns separate:

    (Ωᵤ + Ωᵥ)ᵢⱼ = 2 herm(P)ᵢⱼ / (sⱼ − sᵢ)        (Ωᵤ − Ωᵥ)ᵢⱼ = 2 skew(P)ᵢⱼ / (sⱼ + sᵢ)

Only the first is dropped within a cluster. The second keeps Σ Hermitian, which makes U Vᴴ the polar
factor and tr Σ the nuclear norm. For distinct values, see Wan and Zhang (2019).
"""

import functools

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import are_known
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import as_column, as_row, dot, inner, like, outer, size
from tfgrads._numerics.matrices.implicit import LinearSystem
from tfgrads._numerics.matrices.ties import reciprocal_unless, resolution


def svd_pullback(
    a: tf.Tensor, s: tf.Tensor, bases: Tensors, g_s: tf.Tensor, g_bases: Tensors
) -> tf.Tensor:
    """The gradient in A = U diag(s) Vᴴ, for the bases U and V, which have a column for each s."""
    (u, v), k = bases, size(s)
    # Which bases may not be square, 0 for U and 1 for V. Only those can turn out of their span.
    long = [i for i, x in enumerate(bases) if not (are_known(size(x, -2), k) and size(x, -2) == k)]

    def beyond(side: int, x: tf.Tensor) -> tf.Tensor:
        rest, rows = x - dot(bases[side], inner(bases[side], x)), size(bases[side], -2)
        return rest if are_known(rows, k) else rest * like(rows > k, x)

    def blocks() -> Tensors:
        """Σ, and the parts of A V outside U and of Aᴴ U outside V: 0, with derivatives in A."""
        images = [dot(a, v), inner(a, u) if 1 in long else None]
        return [inner(u, images[0]), *(beyond(side, images[side]) for side in long)]

    system = LinearSystem(_turns, _turns_adjoint, functools.partial(_slope, long))
    upstream = [*map(inner, bases, g_bases), *(beyond(side, g_bases[side]) for side in long)]
    middle, *outer_parts = system.adjoint.solution(_constants(s, u, v), blocks, upstream)
    parts = dict(zip(long, outer_parts, strict=True))
    left = dot(u, algebra.plus_diagonal(middle, g_s))
    gradient = outer(left + parts[0] if 0 in parts else left, v)
    return gradient + outer(u, parts[1]) if 1 in parts else gradient


def _constants(s: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> Tensors:
    """The factors that take herm(P) and skew(P) to Ωᵤ and Ωᵥ, and 1 / s."""
    s = tf.math.real(s)
    slack = resolution(s, u)
    pair_slack = tf.maximum(as_row(slack), as_column(slack))
    gaps, sums = as_row(s) - as_column(s), as_row(s) + as_column(s)
    is_tied = tf.abs(gaps) <= pair_slack
    over_gaps = reciprocal_unless(is_tied, gaps)
    over_sums = reciprocal_unless(sums <= pair_slack, sums)
    for_u = for_v = over_sums
    if u.dtype.is_complex:
        # u and v may share any phase. As in stock, the shorter vector's phase is held fixed.
        is_alone = tf.reduce_sum(like(is_tied, s), -1) < like(2, s)
        shift = like(is_alone, s) * (like(tf.greater(size(u, -2), size(v, -2)), s) * 2 - 1)
        for_u = algebra.with_diagonal(over_sums, algebra.diagonal(over_sums) * (shift + 1))
        for_v = algebra.with_diagonal(over_sums, algebra.diagonal(over_sums) * (-shift + 1))
    return [like(x, u) for x in (over_gaps, for_u, for_v, as_row(reciprocal_unless(s <= slack, s)))]


def _turns(constants: Tensors, changes: Tensors) -> Tensors:
    (over_gaps, for_u, for_v, over_s), (p, *beyond) = constants, changes
    common, opposed = over_gaps * algebra.hermitian_part(p), algebra.skew_part(p)
    return [common + for_u * opposed, common - for_v * opposed, *(x * over_s for x in beyond)]


def _turns_adjoint(constants: Tensors, upstream: Tensors) -> Tensors:
    (over_gaps, for_u, for_v, over_s), (g_u, g_v, *beyond) = constants, upstream
    common = algebra.hermitian_part(over_gaps * (g_u + g_v))
    opposed = algebra.skew_part(for_u * g_u - for_v * g_v)
    return [common + opposed, *(x * over_s for x in beyond)]


def _slope(long: list[int], _: Tensors, turns: Tensors, duals: Tensors) -> Tensors:
    """For Zᵤ and Zᵥ, the parts outside the spans, the system is

    P = Ωᵤ Σ − Σ Ωᵥ − Dᵤᴴ Zᵤ − Zᵥᴴ Dᵥ,    Pᵤ = Dᵤ Σ − Zᵤ Ωᵥ,    Pᵥ = Dᵥ Σᴴ − Zᵥ Ωᵤ.
    """
    y = duals[0]
    in_sigma, in_beyond = outer(y, turns[1]) - inner(turns[0], y), []
    for side, d, dual in zip(long, turns[2:], duals[1:], strict=True):
        in_sigma -= inner(dual, d) if side else inner(d, dual)
        in_beyond.append(dot(d, algebra.adjoint(y) if side else y) + outer(dual, turns[1 - side]))
    return [in_sigma, *in_beyond]
