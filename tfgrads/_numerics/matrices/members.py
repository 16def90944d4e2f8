"""Absorbing zeros matrix by matrix.

The kernels multiply zero by NaN, so a broken member of a batch spoils a shared parameter's gradient
even if nothing uses it. Such a member gets harmless factors. Masking the result instead would leave
the NaN in the next derivative.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._core.rules.absorbing import support, unless_dropped
from tfgrads._core.rules.masks import or_zero
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._numerics.matrices.algebra import MATRIX_AXES, identity_like, like


def is_used(*upstream: tf.Tensor) -> tf.Tensor:
    """For each member, as [..., 1, 1], whether no selection has dropped all its gradients."""
    flags = (tf.reduce_any(support(g), MATRIX_AXES, keepdims=True) for g in upstream)
    return functools.reduce(tf.logical_or, flags)


def is_sound(a: tf.Tensor) -> tf.Tensor:
    """For each member, as [..., 1, 1], whether it is finite."""
    return tf.reduce_all(is_finite(a), MATRIX_AXES, keepdims=True)


def or_identity(keep: tf.Tensor, a: tf.Tensor) -> tf.Tensor:
    return or_zero(keep, a) + like(~keep, a) * identity_like(a)


def or_nan(keep: tf.Tensor, a: tf.Tensor) -> tf.Tensor:
    """NaN, and a NaN gradient, where not kept. A constant NaN would trip `check_numerics`."""
    flag = tf.cast(keep, a.dtype.real_dtype)
    return a * like(tf.sqrt(flag + flag - like(1, flag)), a)


def sparing(
    pullback: Callable[..., tf.Tensor],
    factors: Sequence[tf.Tensor],
    upstream: Sequence[tf.Tensor],
    stand_in: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = or_zero,
) -> tf.Tensor:
    """`pullback(*factors)`, which is zero for a member whose upstream gradients are.

    All are batches of matrices. `stand_in` replaces each factor of an unused member that has one
    that is not finite.
    """

    def spared() -> tf.Tensor:
        keep = is_used(*upstream) | functools.reduce(tf.logical_and, map(is_sound, factors))
        return pullback(*(stand_in(keep, factor) for factor in factors))

    return unless_dropped(lambda: pullback(*factors), spared)
