"""Decompositions of finite matrices [batch, m, n], to working precision under XLA as well."""

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._numerics.matrices import jacobi
from tfgrads._numerics.matrices.algebra import adjoint, divided, is_wide, scale_of


def eigh(a: tf.Tensor) -> Tensors:
    """Rising real w and V with A = V diag(w) Vᴴ, for a Hermitian A."""
    if not is_compiling():
        w, v = tf.linalg.eigh(a)
        return tf.math.real(w), v
    scale = scale_of(a)
    w, v = (tf.linalg.eigh if a.dtype == tf.float32 else jacobi.eigh)(divided(a, scale))
    return w * scale[..., 0], v


def svd(a: tf.Tensor) -> Tensors:
    """Falling s, U and V with A = U diag(s) Vᴴ, and as many columns as s has."""
    if not is_compiling():
        return tf.linalg.svd(a)
    if is_wide(a):
        s, v, u = svd(adjoint(a))
        return s, u, v
    scale = scale_of(a)
    s, u, v = jacobi.svd(divided(a, scale))
    return s * scale[..., 0], u, v
