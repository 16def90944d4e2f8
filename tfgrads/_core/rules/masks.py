"""Products and quotients in which zeros absorb, made of ops whose own gradients are right.

A finite factor is never masked where its derivative counts: forward mode differentiates a rule in
its upstream gradient, and a Hessian at a minimum passes through a gradient of exactly 0.
"""

import itertools
from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.predicates import is_finite, is_nonzero, logical_or
from tfgrads._core.tensors.selection import filled_like, keep_where, replace_where

_ops = tf.raw_ops
Mask = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def one_sided_product(x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """x · g, and 0 wherever g is 0."""
    if g.dtype.is_complex:  # Stock's rule for MulNoNan does not conjugate.
        return _ops.Mul(x=g, y=keep_where(is_finite(x) | tf.not_equal(g, 0), x))
    return _ops.MulNoNan(x=x, y=g)


def two_sided_product(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """slope · g, and 0 wherever either is 0."""
    if g.dtype.is_complex:
        return one_sided_product(slope, keep_where(is_finite(g) | tf.not_equal(slope, 0), g))
    if _is_broadcast_against(slope, g):  # Split the small factor, and leave the large one unmasked.
        finite, one = is_finite(slope), filled_like(slope, 1)
        g = _ops.MulNoNan(x=g, y=_ops.Select(condition=finite, x=slope, y=one))
        return _ops.MulNoNan(x=_ops.Select(condition=finite, x=one, y=slope), y=g)
    return _ops.MulNoNan(x=slope, y=_kept(logical_or(is_finite(g), is_nonzero(slope)), g, slope))


def saturating_product(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """The same, for a slope that is 0 only where its own derivatives are."""
    if g.dtype.is_complex or _is_broadcast_against(slope, g):
        return two_sided_product(slope, g)
    return _ops.MulNoNan(x=slope, y=_kept(is_nonzero(slope), g, slope))


def quotient(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y, and 0 wherever g is 0 or y is infinite."""
    infinite = tf.math.is_inf(tf.math.real(y)) | tf.math.is_inf(tf.math.imag(y))
    absorbed = infinite | ((tf.equal(y, 0) | ~is_finite(y)) & tf.equal(g, 0))
    return replace_where(absorbed, g) / replace_where(absorbed, y, 1)


def have_one_static_shape(x: tf.Tensor, y: tf.Tensor) -> bool:
    shape = _internals.static_shape(x)
    return shape is not None and None not in shape and shape == _internals.static_shape(y)


def _kept(keep: tf.Tensor, g: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    """g, and 0 where `keep` is false, which is only where the slope that multiplies it is 0.

    That slope also cancels whatever returns through a dropped element, so the mask need not be
    differentiated and masked again at the next order.
    """
    if have_one_static_shape(slope, g):
        return _as_if(g, lambda: _ops.Select(condition=keep, x=g, y=slope))
    return _ops.MulNoNan(x=g, y=_ops.Cast(x=keep, DstT=g.dtype))


def _as_if(g: tf.Tensor, select: Callable[[], tf.Tensor]) -> tf.Tensor:
    """A selection that tapes and this graph differentiate as g itself. A saved copy is plain."""
    if tf.executing_eagerly() or getattr(g, "graph", None) is not tf.compat.v1.get_default_graph():
        return select()
    with _internals.stop_recording():
        result = select()
    _internals.set_graph_gradient(result.op, lambda op, upstream: (None, upstream, None))
    _internals.record_operation(_internals.Author.COPY, [result], [g], lambda u: [u], lambda t: [t])
    return result


def _is_broadcast_against(x: tf.Tensor, other: tf.Tensor) -> bool:
    """Whether x is known to be broadcast along an axis of the other tensor."""
    small, large = _internals.static_shape(x), _internals.static_shape(other)
    if small is None or large is None:
        return False
    sizes = itertools.zip_longest(reversed(small), reversed(large), fillvalue=1)
    return any(size == 1 and full != 1 for size, full in sizes)
