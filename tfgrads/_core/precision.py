"""Computing in float32 on behalf of the half-precision dtypes."""

import numpy as np
import tensorflow as tf

HALF = frozenset({tf.float16, tf.bfloat16})


def widen(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype in HALF else x


def narrow(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Undo `widen` for a tensor that began as `dtype`."""
    return tf.cast(x, dtype) if dtype in HALF else x


def largest(dtype: tf.DType) -> float:
    """The largest finite number of a float dtype, or of a complex dtype's parts."""
    return float(np.float64(dtype.real_dtype.max))
