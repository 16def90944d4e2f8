"""Least squares (Golub and Pereyra, 1973), with R = B − A X for the residual."""

import tensorflow as tf

from tfgrads._core.ops import within_last
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import are_known
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.matrices.algebra import dot, inner, like, outer, plus_diagonal, size
from tfgrads._numerics.matrices.members import is_sound, is_used, or_identity
from tfgrads._numerics.matrices.pseudoinverse import pseudoinverse


@formula("MatrixSolveLs", costly=True, reads=within_last(2))
def least_squares(
    a: tf.Tensor, b: tf.Tensor, regularizer: tf.Tensor, out: tf.Tensor, *, fast: bool
) -> Partials:
    """Has a gradient with `fast=False` and in the regularizer, and is right for complex input."""
    pullback = _regularized if fast else _minimum_norm

    @shared
    def gradients(g: tf.Tensor) -> Tensors:
        keep = is_used(g) | (is_sound(out) & is_sound(a))
        spared = or_identity(keep, a), keep_where(keep, b), keep_where(keep, out)
        return pullback(*spared, regularizer, g)

    return [lambda g, i=i: gradients(g)[i] for i in range(3)]


def _minimum_norm(
    a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, regularizer: tf.Tensor, g: tf.Tensor
) -> Tensors:
    """X = A⁺ B at constant rank. The kernel ignores the regularizer."""
    inverse = pseudoinverse(a, _kernel_pseudoinverse)
    y = inner(inverse, g)
    in_a = outer(b - dot(a, x), dot(inverse, y)) + outer(inner(inverse, x), g - inner(a, y))
    return in_a - outer(y, x), y, tf.zeros_like(regularizer)


def _kernel_pseudoinverse(a: tf.Tensor) -> tf.Tensor:
    """A⁺ at the rank that the kernel found."""
    span = tf.linalg.qr(a)[0]  # A⁺ = A⁺ Q Qᴴ, and Q may be far smaller than an identity.
    return outer(tf.linalg.lstsq(a, span, fast=False), span)


def _regularized(
    a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, regularizer: tf.Tensor, g: tf.Tensor
) -> Tensors:
    """X = (Aᴴ A + λ)⁻¹ Aᴴ B = Aᴴ (A Aᴴ + λ)⁻¹ B, through the smaller of the two."""

    def factor(gram: tf.Tensor) -> tf.Tensor:
        return tf.linalg.cholesky(plus_diagonal(gram, like(regularizer, a)))

    def overlap(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return like(tf.reduce_sum(tf.math.conj(x) * y), regularizer)

    def tall() -> Tensors:
        z = tf.linalg.cholesky_solve(factor(inner(a, a)), g)
        y = dot(a, z)
        return outer(b - dot(a, x), z) - outer(y, x), y, -overlap(z, x)

    def wide() -> Tensors:
        root = factor(outer(a, a))
        y, z = tf.linalg.cholesky_solve(root, dot(a, g)), tf.linalg.cholesky_solve(root, b)
        return outer(z, g - inner(a, y)) - outer(y, x), y, -overlap(y, z)

    m, n = size(a, -2), size(a, -1)
    return (tall if m >= n else wide)() if are_known(m, n) else either(m >= n, tall, wide)
