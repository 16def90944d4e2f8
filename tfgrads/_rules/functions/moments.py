"""The mean and the variance."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.declare import function_rule
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import keep_where


@function_rule("tf.nn.moments")
def moments(stock: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """Right past the first order before 2.22, and with it Keras's normalization layers."""
    mean, variance = stock(x, *rest)
    if not _internals.MOMENTS_FIX_THE_MEAN or mean.dtype.is_integer:
        return mean, variance
    if not _internals.may_be_differentiated(mean):
        return mean, variance
    # The mean square around a fixed point m is the variance plus |mean − m|².
    centre = keep_where(is_finite(mean), mean)
    return mean, variance - tf.math.squared_difference(centre, tf.stop_gradient(centre))
