"""Window functions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.pathwise import pathwise
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, function_rule
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where


@function_rule("tf.signal.kaiser_window")
def kaiser(stock: Callable[..., tf.Tensor], length: Any, beta: Any, *rest: Any) -> tf.Tensor:
    """Right at β = 0; also for `kaiser_bessel_derived_window`."""
    window = stock(length, beta, *rest)
    if not (tf.is_tensor(beta) and _internals.may_be_differentiated(beta)) or window.shape == [1]:
        return window

    def slope(window: tf.Tensor, beta: tf.Tensor) -> Partials:
        """Of I₀(β r) / I₀(β), where r runs over a half circle."""
        growth = lambda x: tf.math.bessel_i1e(x) / tf.math.bessel_i0e(x)
        one = tf.ones([], beta.dtype)
        r = tf.sqrt(tf.nn.relu(1 - tf.square(tf.linspace(-one, one, tf.shape(window)[-1]))))
        rate = r * growth(beta * r) - growth(beta)
        # Older releases scale the window by exp(2 β (r − 1)) below 0.
        if "abs" not in stock.__code__.co_names:
            rate += keep_where(beta < 0, 2 * (r - 1))
        return [lambda g: times(window * rate, g)]

    wide = widen(window)
    return narrow(pathwise(slope, wide, tf.cast(beta, wide.dtype)), window.dtype)
