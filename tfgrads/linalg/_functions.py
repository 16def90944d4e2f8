"""The public functions."""

from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, reshape
from tfgrads._core.tensors.precision import epsilon
from tfgrads._numerics.matrices import algebra, decompositions, frechet, spectral
from tfgrads._numerics.matrices.algebra import like, size
from tfgrads._numerics.matrices.dilation import SingularSpectrum
from tfgrads._numerics.matrices.exponential import exponential_along
from tfgrads._numerics.matrices.members import is_sound, or_identity, or_nan
from tfgrads._numerics.matrices.pseudoinverse import pseudoinverse
from tfgrads._numerics.matrices.ties import reciprocal_unless
from tfgrads.linalg._arguments import checked_rcond, folded, matrices
from tfgrads.linalg._samples import Function, orders_needed, sampled


@calls_user_code
def matrix_function(f: Function, a: Any) -> tf.Tensor:
    """V f(w) Vᴴ, where V diag(w) Vᴴ is the Hermitian part of `a`.

    Its derivatives are right to third order, however close the eigenvalues are; a fourth raises.

    Args:
        f: an elementwise TensorFlow function, called on the real eigenvalues [..., n]. It may
            return complex values. Gradients also reach what it closes over.
        a: square matrices [..., n, n].
    """

    def decompose(a: tf.Tensor) -> Tensors:
        w, v = decompositions.eigh(algebra.hermitian_part(a))
        return w, v, v

    return _of_spectrum(with_autograph(f), matrices(a, square=True), decompose, spectral.Spectrum)


@calls_user_code
def singular_value_function(f: Function, a: Any) -> tf.Tensor:
    """U f(s) Vᴴ, where U diag(s) Vᴴ is `a`. With `tf.ones_like` that is the polar factor.

    `a` is [..., m, n], and `f` is called on its singular values. The derivatives are as for
    `matrix_function`, but where a singular value is 0 they exist only if f(0) is 0.
    """
    f, a = with_autograph(f), matrices(a, square=False)
    return _of_spectrum(f, a, decompositions.svd, SingularSpectrum)


@without_autograph
def pinv(a: Any, rcond: Any = None) -> tf.Tensor:
    """The pseudoinverse [..., n, m] of `a`, with right derivatives where the rank stays constant.

    Args:
        a: matrices [..., m, n].
        rcond: singular values up to this share of the largest count as 0. It is a number, or one
            for each matrix, and gets no gradient. The default is 10 max(m, n) ε.
    """
    a = matrices(a, square=False)
    if rcond is None:
        return pseudoinverse(a, _at_numerical_rank)
    # A singular value below the cutoff need not be small, and then it still rotates the singular
    # vectors that are kept. So the rule must see all of them.
    cutoff = algebra.as_column(checked_rcond(rcond, a))
    scale = algebra.scale_of(or_identity(is_sound(a), a))
    inverse = singular_value_function(lambda s: _inverted(s, cutoff), algebra.divided(a, scale))
    return algebra.adjoint(algebra.divided(inverse, scale))


@without_autograph
def expm(a: Any) -> tf.Tensor:
    """The exponential of square matrices [..., n, n], right to any order for stiff ones too."""
    return frechet.derivative(exponential_along, matrices(a, square=True))


def _of_spectrum(
    f: Function, a: tf.Tensor, decompose: Function, kind: type[spectral.Spectrum]
) -> tf.Tensor:
    orders = orders_needed(a)
    a, unfolded = folded(a)
    with _internals.stop_recording():
        sound = is_sound(a)
        values, left, right = map(tf.stop_gradient, decompose(or_identity(sound, a)))
        health = or_nan(sound[..., 0], like(1, values))
    parts = []
    for samples in sampled(f, unfolded(values), orders):
        samples = [reshape(y, dimensions(values)) for y in samples]
        spectrum = kind(values, left, right, list(map(tf.stop_gradient, samples)), health)
        parts.append(unfolded(spectral.derivative(spectrum, a, samples)))
    if len(parts) == 1:
        return parts[0]
    return parts[0] + like(1j, a) * parts[1] if a.dtype.is_complex else tf.complex(*parts)


def _at_numerical_rank(a: tf.Tensor) -> tf.Tensor:
    a, unfolded = folded(a)
    sound = is_sound(a)
    s, u, v = decompositions.svd(or_identity(sound, a))
    cutoff = like(tf.maximum(size(a, -2), size(a)), s) * like(10 * epsilon(s.dtype), s)
    inverse = or_nan(sound, algebra.outer(v * algebra.as_row(like(_inverted(s, cutoff), v)), u))
    return unfolded(spectral.only_by_rule([inverse], a)[0])


def _inverted(s: tf.Tensor, cutoff: tf.Tensor) -> tf.Tensor:
    return reciprocal_unless(s <= cutoff * s[..., :1], s)
