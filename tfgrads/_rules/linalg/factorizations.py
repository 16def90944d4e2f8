"""Cholesky, QR and LU."""

from collections.abc import Sequence

import tensorflow as tf

from tfgrads._core.ops import over_leading_axes, within_last
from tfgrads._core.rules.absorbing import unless_dropped
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import Size, are_known
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import adjoint, dot, inner, like, outer, size, upper
from tfgrads._numerics.matrices.determinants import inverse_adjoint
from tfgrads._numerics.matrices.members import is_sound, is_used, or_identity, or_nan, sparing


@formula("Cholesky", costly=True, stacking=over_leading_axes(), reads=within_last(2))
def cholesky(out: tf.Tensor) -> Partial:
    """An unused member of a batch that is not positive definite gets zero, not NaN."""

    def pullback(factor: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        # Murray (2016), "Differentiation of the Cholesky decomposition".
        inverse = tf.linalg.triangular_solve(factor, algebra.identity_like(factor))
        middle = algebra.lower_half(inner(factor, g))
        return algebra.hermitian_part(algebra.into_bases(inverse, middle, inverse))

    def spared(g: tf.Tensor) -> tf.Tensor:
        sound = is_sound(out)  # The factor does not depend on g, so many rows can share it.
        return or_nan(sound | ~is_used(g), pullback(or_identity(sound, out), g))

    return lambda g: unless_dropped(lambda: pullback(out, g), lambda: spared(g))


@formula("Qr", costly=True, stacking=over_leading_axes(), reads=within_last(2))
def qr(a: tf.Tensor, outs: Sequence[tf.Tensor], *, full_matrices: bool) -> Partial:
    """In every shape, beside unused columns that are dependent, and if only the last one is."""
    m, n = size(a, -2), size(a, -1)
    k = algebra.smaller(m, n)

    def partial(g_q: tf.Tensor, g_r: tf.Tensor) -> tf.Tensor:
        def pullback(q: tf.Tensor, r: tf.Tensor) -> tf.Tensor:
            q_bar, r_bar = g_q, g_r
            if full_matrices and not (are_known(m, n) and m <= n):
                q_bar = _into_leading_columns(q, g_q, k)
                q, r, r_bar = q[..., :k], r[..., :k, :], g_r[..., :k, :]
            if are_known(m, n) and m >= n:
                return _thin_qr(q, r, q_bar, r_bar)
            # The columns past the k-th are Q times their part of R.
            q_bar += dot(q, outer(r[..., k:], r_bar[..., k:]))
            leading = _thin_qr(q, r[..., :k], q_bar, r_bar[..., :k])
            return tf.concat([leading, dot(q, r_bar[..., k:])], -1)

        return sparing(pullback, outs, [g_q, g_r], or_identity)

    return partial


@formula("Lu", costly=True, stacking=over_leading_axes(), reads=within_last(2))
def lu(outs: Sequence[tf.Tensor]) -> Partial:
    """Stock has no rule. The pivots are held fixed."""
    packed, order = outs

    def partial(g: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        # dL = L · strictly_lower(X) and dU = upper(X) · U, where X = L⁻¹ P dA U⁻¹.
        left = algebra.with_diagonal(algebra.lower(packed), tf.ones_like(algebra.diagonal(packed)))
        right = upper(packed)
        from_left = inner(left, g - upper(g))
        middle = from_left - upper(from_left) + upper(outer(upper(g), right))
        permuted = tf.linalg.triangular_solve(left, _over_adjoint(middle, right), adjoint=True)
        return inner(tf.one_hot(order, size(packed), dtype=g.dtype), permuted)

    return partial


def _thin_qr(q: tf.Tensor, r: tf.Tensor, g_q: tf.Tensor, g_r: tf.Tensor) -> tf.Tensor:
    """For a square R. Seeger et al. (2017), "Auto-differentiating linear algebra"."""
    half = algebra.lower_half(outer(r, g_r) - inner(g_q, q))
    numerator = g_q + dot(q, half + adjoint(half))
    m, n = size(q, -2), size(q)
    if not (q.dtype.is_complex or (are_known(m, n) and m > n)):
        # The last column of a square Q follows from the others, so R's last pivot cancels.
        is_last = tf.equal(tf.range(n), m - 1)
        numerator = tf.where(is_last, dot(q, g_r[..., -1:]), numerator)
        r = tf.where(is_last & algebra.as_column(is_last), like(1, r), r)

    def absorbing() -> tf.Tensor:
        """Put 1 for a zero pivot of R, if the numerator is 0 from that column on."""
        needed = tf.cumsum(tf.reduce_sum(tf.abs(numerator), -2), -1, reverse=True)
        idle = tf.equal(needed + tf.abs(algebra.diagonal(r)), like(0, needed))
        return _over_adjoint(numerator, algebra.plus_diagonal(r, like(idle, r)))

    return unless_dropped(lambda: _over_adjoint(numerator, r), absorbing)


def _into_leading_columns(q: tf.Tensor, g: tf.Tensor, k: Size) -> tf.Tensor:
    """A full Q's gradient, as one in its first k columns, which determine the others.

    Q is a product of k reflections, so Q N = N for some N = [top; I]. Then Nᴴ dQ N = 0
    says how the other columns turn among themselves (Papanicolopulos, 2024).
    """
    first, rest = q[..., :k], q[..., k:]
    moved = algebra.plus_diagonal(q[..., :k, :k], like(-1, q))
    may_be_singular = tf.ones_like(tf.reduce_sum(algebra.diagonal(moved), -1), tf.bool)
    top = -outer(inverse_adjoint(moved, may_be_singular)[0], q[..., k:, :k])
    spin = algebra.skew_part(inner(rest, g[..., k:]))
    g_first = g[..., :k] - dot(first, algebra.from_bases(top, spin, top))
    g_first -= algebra.from_bases(rest, spin, top)
    return g_first - dot(rest, inner(g[..., k:], first) + outer(spin, top))


def _over_adjoint(x: tf.Tensor, r: tf.Tensor) -> tf.Tensor:
    """X R⁻ᴴ for an upper triangle R."""
    return adjoint(tf.linalg.triangular_solve(r, adjoint(x), lower=False))
