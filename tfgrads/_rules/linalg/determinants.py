"""Determinants."""

from collections.abc import Sequence

import tensorflow as tf

from tfgrads._core.ops import over_leading_axes, within_last
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._numerics.matrices.algebra import like, per_matrix
from tfgrads._numerics.matrices.determinants import cofactors, inverse_adjoint, sign_pullback


@formula("MatrixDeterminant", holomorphic=True, stacking=over_leading_axes(), reads=within_last(2))
def determinant(a: tf.Tensor) -> Partial:
    """Right to higher orders at repeated singular values and at low rank, and at any scale."""
    return lambda g: times(cofactors(a), per_matrix(g))


@formula("LogMatrixDeterminant", stacking=over_leading_axes(), reads=within_last(2))
def log_determinant(a: tf.Tensor, outs: Sequence[tf.Tensor]) -> Partial:
    """Right to higher orders, and for badly scaled input; a complex sign has its gradient."""

    def partial(g_sign: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        # d log det(A) = tr(A⁻¹ dA). A tape does not keep the sign.
        inverse, *sign = inverse_adjoint(a, ~tf.math.is_finite(tf.math.real(outs[1])))
        if a.dtype.is_complex:
            g = like(tf.math.real(g), a) + sign_pullback(sign[0], g_sign)
        return times(inverse, per_matrix(g))

    return partial
