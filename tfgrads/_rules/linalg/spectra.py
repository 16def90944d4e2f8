"""Eigenvalues and singular values. docs/kinks.md has the policy for gauge and ties."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import Kinks, over_leading_axes, within_last
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._numerics.matrices.algebra import as_row, dot, inner, like, outer, size
from tfgrads._numerics.matrices.eigenvectors import general_pullback, hermitian_pullback, into_lower
from tfgrads._numerics.matrices.members import sparing
from tfgrads._numerics.matrices.singular_vectors import svd_pullback

_SPECTRUM: dict[str, Any] = {
    "kinks": Kinks.AT_TIED_SPECTRA,
    "costly": True,
    "stacking": over_leading_axes(),
    "reads": within_last(2),
}


@formula("SelfAdjointEigV2", **_SPECTRUM)
def eigh(a: tf.Tensor, outs: Sequence[tf.Tensor], *, compute_v: bool) -> Partial:
    """Right at any scale, and to any order for the span of tied eigenvectors."""

    def of_values(g_w: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        def pullback(a: tf.Tensor) -> tf.Tensor:
            v = tf.linalg.eigh(a)[1]
            return into_lower(outer(v * as_row(g_w), v))

        return sparing(pullback, [a], [as_row(g_w)])

    def partial(g_w: tf.Tensor, g_v: tf.Tensor) -> tf.Tensor:
        pullback = lambda w, v: hermitian_pullback(a, w[..., 0, :], v, g_w, g_v)
        return sparing(pullback, [as_row(outs[0]), outs[1]], [as_row(g_w), g_v])

    return partial if compute_v else of_values


@formula("Eig", **_SPECTRUM)
def eig(a: tf.Tensor, outs: Sequence[tf.Tensor], *, compute_v: bool) -> Partial:
    """Right at any scale, and to any order for the span of tied eigenvectors."""

    def of_values(g_w: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        v = tf.linalg.eig(a)[1]
        return like(tf.linalg.solve(v, outer(tf.linalg.diag(g_w), v), adjoint=True), a)

    partial = lambda g_w, g_v: general_pullback(a, outs[0], outs[1], g_w, g_v)
    return partial if compute_v else of_values


@formula("Svd", **_SPECTRUM)
def svd(
    a: tf.Tensor, outs: Sequence[tf.Tensor], *, compute_uv: bool, full_matrices: bool
) -> Partial:
    """Right at any scale, at ties for the polar factor and for spans, and in every shape."""

    def of_values(g_s: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        def pullback(a: tf.Tensor) -> tf.Tensor:
            _, u, v = tf.linalg.svd(a)
            return outer(u * as_row(g_s), v)

        return sparing(pullback, [a], [as_row(g_s)])

    def partial(g_s: tf.Tensor, *g_bases: tf.Tensor) -> tf.Tensor:
        def pullback(a: tf.Tensor, s: tf.Tensor, *bases: tf.Tensor) -> tf.Tensor:
            pairs = list(zip(bases, g_bases, strict=True))
            if full_matrices:
                pairs = [_thin(basis, g, size(s)) for basis, g in pairs]
            bases, upstream = zip(*pairs, strict=True)
            return svd_pullback(a, s[..., 0, :], bases, g_s, upstream)

        return sparing(pullback, [a, as_row(outs[0]), *outs[1:]], [as_row(g_s), *g_bases])

    return partial if compute_uv else of_values


def _thin(basis: tf.Tensor, g: tf.Tensor, k: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first k columns and their gradient. The rest turn only as much as they must."""
    first, rest = basis[..., :k], basis[..., k:]
    return first, g[..., :k] - dot(rest, inner(g[..., k:], first))
