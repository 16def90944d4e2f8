"""Logarithms of positive normal numbers in plain arithmetic, for use inside compiled kernels.

On a CPU, XLA takes float64 logarithms one at a time, which also slows the loop around them.

A power of two is split off, and the rest is the series of atanh (DLMF 4.6.4). Its truncation costs
a relative error below 3e-9 in float32 and 3e-17 in float64, so rounding decides.
"""

import math

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series.taylor import polynomial

_BITS = {tf.float32: tf.int32, tf.float64: tf.int64}
_ATANH_TERMS = {tf.float32: 4, tf.float64: 9}
# Finite, so that 0 · log 0 is 0, and so large that every other power of 0 is 0 or infinite.
_LOG_OF_ZERO = -1e20


def log(x: tf.Tensor, less_one: tf.Tensor | None = None) -> tf.Tensor:
    """log(x). Near 1 it reads `less_one`, if x − 1 is known more accurately than x."""
    exponent, inverse = _nearest_power_of_two(x)
    excess = x * inverse - 1
    if less_one is not None:
        excess = tf.where(tf.equal(exponent, 0), less_one, excess)
    z = excess / (excess + 2)
    return exponent * math.log(2) + (2 * z + _atanh_remainder(z))


def log_of_base(x: tf.Tensor, less_one: tf.Tensor) -> tf.Tensor:
    """`log`, for the base of a power, which may be 0."""
    return keep_where(x > 0, log(x, less_one), _LOG_OF_ZERO)


def log1p_minus(t: tf.Tensor) -> tf.Tensor:
    """log(1 + t) − t, for t well above −1."""
    exponent, inverse = _nearest_power_of_two(1 + t)
    excess = t * inverse + (inverse - 1)
    z = excess / (excess + 2)
    leading = tf.where(tf.equal(exponent, 0), -t * z, exponent * math.log(2) + 2 * z - t)
    return leading + _atanh_remainder(z)


def _nearest_power_of_two(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """k and 2⁻ᵏ. They have no gradient, so the logarithm's own comes out right."""
    limits = np.finfo(x.dtype.as_numpy_dtype)
    bias = limits.maxexp - 1
    bits = tf.bitcast(tf.minimum(x * math.sqrt(2), limits.max / 2), _BITS[x.dtype])
    exponent = tf.bitwise.right_shift(bits, limits.nmant) - bias
    inverse = tf.bitcast(tf.bitwise.left_shift(bias - exponent, limits.nmant), x.dtype)
    return tf.cast(tf.cast(exponent, tf.int32), x.dtype), inverse


def _atanh_remainder(z: tf.Tensor) -> tf.Tensor:
    """2 (atanh z − z), for |z| ≤ 3 − √8."""
    square = z * z
    coefficients = [2 / (2 * k + 3) for k in range(_ATANH_TERMS[z.dtype])]
    return polynomial(coefficients, square) * (square * z)
