"""Products in which zeros absorb, made of ops whose own gradients are right.

A finite factor is never masked where its derivative counts: forward mode differentiates a rule in
its upstream gradient, and a Hessian at a minimum passes through a gradient of exactly 0.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfgrads._core.ops.bounds import ZERO, Origin
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.tensors.broadcasting import is_broadcast_against
from tfgrads._core.tensors.inspection import may_be_infinite
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.predicates import is_finite, is_nonzero, logical_or
from tfgrads._core.tensors.selection import filled_like, keep_where

_ops = tf.raw_ops


def mark(gradients: Iterable[Any]) -> None:
    """Say that the zeros of these select, even in a product that differentiates them."""
    for g in gradients:
        g._tfgrads_is_mask = True


def is_mask(factor: tf.Tensor) -> bool:
    return hasattr(factor, "_tfgrads_is_mask")


def one_sided_product(x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """x · g, and 0 wherever g is 0. At the next order, those zeros select."""
    if g.dtype.is_complex:  # Stock's rule for MulNoNan does not conjugate.
        mark([g])
        return _ops.Mul(x=g, y=keep_where(is_finite(x) | is_nonzero(g), x))
    if g.dtype == tf.bfloat16:  # A GPU has no kernel for it.
        return narrow(_ops.MulNoNan(x=widen(x), y=widen(g)), g.dtype)
    return _ops.MulNoNan(x=x, y=g)


def or_zero(keep: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`keep_where`, whose kernel is several times slower on a CPU."""
    if x.dtype.is_complex:
        return keep_where(keep, x)
    return one_sided_product(x, _ops.Cast(x=keep, DstT=x.dtype))


def mask_product(mask: tf.Tensor, g: tf.Tensor, is_wild: bool) -> tf.Tensor:
    """mask · g, and 0 wherever the mask is 0. If it may be infinite, also wherever g is."""
    if not is_wild:
        return one_sided_product(g, mask)
    if is_broadcast_against(mask, g) and not g.dtype.is_complex:  # Split the small factor.
        finite, one = is_finite(mask), filled_like(mask, 1)
        g = one_sided_product(g, _ops.Select(condition=finite, x=mask, y=one))
        return one_sided_product(_ops.Select(condition=finite, x=one, y=mask), g)
    return _two_sided(g, mask)


def masked_product(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """x · y, and 0 wherever either is 0, for formulas in which both are known to be exact."""
    if tf.executing_eagerly():
        plain = _ops.Mul(x=y, y=x)
        return _two_sided(x, y) if may_be_infinite(plain) else plain
    of_x, of_y = known(x), known(y)
    if of_x.is_ordinary or of_y.is_ordinary:
        return _ops.Mul(x=y, y=x)
    if of_y.is_finite:
        result = one_sided_product(x, y)
    else:
        result = one_sided_product(y, x) if of_x.origin == Origin.CONSTANT else _two_sided(x, y)
    return assume(result, ZERO) if ZERO in (of_x, of_y) else result


def _two_sided(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return one_sided_product(x, or_zero(logical_or(is_finite(y), is_nonzero(x)), y))
