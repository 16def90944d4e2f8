"""Telling whether numbers stay inside a dtype's range, and scaling them exactly if they do not."""

import math

import numpy as np
import tensorflow as tf

from tfgrads._internals import host_array

_WIDEST_EXPONENT = 1022
_POWERS_OF_TWO = np.ldexp(1.0, np.arange(-_WIDEST_EXPONENT, _WIDEST_EXPONENT + 1))
# Beyond this many elements, bounding their products in NumPy costs more time than it saves.
_MOST_TO_INSPECT = 10_000


def known_bounds(x: tf.Tensor) -> tuple[float, float]:
    """The least and greatest element of a real x, or NaN if it is empty or not known now."""
    values = host_array(x)
    if values is None or not values.size:
        return math.nan, math.nan
    return float(values.min()), float(values.max())


def products_stay_within(x: tf.Tensor, bits: int) -> bool:
    """Whether it is known now that every product of elements of x lies between 2 ** ±bits."""
    values = host_array(x)
    if values is None or values.size > _MOST_TO_INSPECT:
        return False
    with np.errstate(all="ignore"):
        sizes = np.abs(values)
        # Kernels flush denormals to zero.
        is_normal = sizes.min(initial=1) >= np.finfo(sizes.dtype).tiny
        return bool(is_normal and np.abs(np.log2(sizes)).sum() < bits)


def scaled(x: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """x · 2 ** exponent, exactly, for a double x and an int32 exponent that is clipped to ±2044."""
    exponent = tf.maximum(tf.minimum(exponent, 2 * _WIDEST_EXPONENT), -2 * _WIDEST_EXPONENT)
    powers, half = tf.constant(_POWERS_OF_TWO, x.dtype), exponent // 2
    first, second = (tf.gather(powers, n + _WIDEST_EXPONENT) for n in (half, exponent - half))
    # Grappler would multiply two constant factors of a Mul first, and overflow.
    return tf.raw_ops.MulNoNan(x=second, y=tf.raw_ops.MulNoNan(x=first, y=x))
