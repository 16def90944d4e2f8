"""A user's elementwise function and its derivatives, at the eigenvalues.

All are taken at the call, and never in the backward pass, by when what `f` closes over may differ.
"""

import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.selection import filled_like
from tfgrads._numerics.matrices.algebra import like, size
from tfgrads._numerics.matrices.differences import HIGHEST_ORDER
from tfgrads._numerics.matrices.members import or_nan

Function = Callable[[tf.Tensor], Any]


def orders_needed(a: tf.Tensor) -> int:
    """The first derivative at close eigenvalues takes two of f."""
    if not tf.executing_eagerly():
        return HIGHEST_ORDER
    return (0, 2, HIGHEST_ORDER)[_internals.possible_gradient_order([a])]


def sampled(f: Function, x: tf.Tensor, orders: int) -> list[list[tf.Tensor]]:
    """f and its derivatives at x, as many as exist; for a complex f, those of each part."""
    is_complex = []

    def part(take: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
        def real_valued(x: tf.Tensor) -> tf.Tensor:
            y = _checked(f(x), x)
            is_complex.append(y.dtype.is_complex)
            return take(y)

        return _derivatives(real_valued, x, orders)

    real = part(tf.math.real)
    return [real, part(tf.math.imag)] if any(is_complex) else [real]


def _derivatives(f: Function, x: tf.Tensor, orders: int) -> list[tf.Tensor]:
    if not orders:
        return [f(x)]
    with tf.GradientTape(persistent=orders == 1, watch_accessed_variables=False) as tape:
        tape.watch(x)
        lower = _derivatives(f, x, orders - 1)
    if len(lower) < orders:
        return lower
    try:
        highest = tape.gradient(lower[-1], x)
    except LookupError as error:
        if not _internals.is_missing_rule(error):
            raise
        return lower
    if highest is None:
        return [*lower, tf.zeros_like(x)]
    highest = tf.convert_to_tensor(highest)
    if orders == 1:
        highest = _if_elementwise(highest, lambda signs: tape.gradient(lower[0], x, signs))
    return [*lower, highest]


def _if_elementwise(slope: tf.Tensor, pull_back: Function) -> tf.Tensor:
    """The slope, if flipping every other output flips it in just those places.

    Otherwise f mixes its arguments, which raises eagerly and gives NaN in a graph.
    """
    signs = like(tf.range(size(slope)) % 2 * 2 - 1, slope)
    fixed = tf.stop_gradient(slope)
    with _internals.unchecked():
        flipped = tf.convert_to_tensor(pull_back(tf.broadcast_to(signs, dimensions(slope))))
        allowed = tf.reduce_max(tf.abs(fixed), -1, keepdims=True) * like(1e-3, slope)
        mixes = tf.abs(tf.stop_gradient(flipped) - fixed * signs) > allowed
    if not tf.executing_eagerly():
        return or_nan(~mixes, slope)
    if tf.reduce_any(mixes):
        raise ValueError("f must be elementwise, but each of its results depends on several values")
    return slope


def _checked(y: Any, x: tf.Tensor) -> tf.Tensor:
    if isinstance(y, numbers.Real):
        return filled_like(x, float(y))
    # A NumPy result has no derivative, and would be taken for a constant.
    if not tf.is_tensor(y):
        raise TypeError(f"f must return a tensor, but returned {y!r:.60}")
    y = tf.convert_to_tensor(y)
    if y.dtype.real_dtype != x.dtype:
        raise TypeError(f"f must keep its argument's dtype {x.dtype.name}, but gave {y.dtype.name}")
    if not y.shape.is_compatible_with(x.shape):
        raise ValueError(f"f must be elementwise, but it took shape {x.shape} to {y.shape}")
    return y
