"""Computing in a wider dtype than the one that came in."""

import numpy as np
import tensorflow as tf

HALF = frozenset({tf.float16, tf.bfloat16})
_EPSILON = {tf.float64: 2.0**-52, tf.float32: 2.0**-23, tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}


def widen(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype in HALF else x


def narrow(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Undo `widen` for a tensor that began as `dtype`."""
    return tf.cast(x, dtype) if dtype in HALF else x


def in_double(x: tf.Tensor) -> tf.Tensor:
    """x as float64, or as complex128 if it is complex."""
    return tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64)


def largest(dtype: tf.DType) -> float:
    """The largest finite number of a float dtype, or of a complex dtype's parts."""
    return float(np.float64(dtype.real_dtype.max))


def epsilon(dtype: tf.DType) -> float:
    """The spacing at 1 of a float dtype, or of a complex dtype's parts."""
    return _EPSILON[dtype.real_dtype]


def cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast`, which is slow to find that there is nothing to do."""
    return x if x.dtype == dtype else tf.cast(x, dtype)
