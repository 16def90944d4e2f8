"""Looking at an eager tensor, to spare it a mask. A graph's tensor may hold anything."""

import cmath
import math

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.precision import widen

_VECTORIZED = (np.dtype(np.float32), np.dtype(np.float64))


def may_be_infinite(x: tf.Tensor) -> bool:
    """Or NaN. From another device this reads one number."""
    if type(x) is not _internals.EagerTensor:
        return True
    values = _internals.host_array(x)
    if values is not None and values.dtype in _VECTORIZED:
        # `sum` is slower, and `max` and `dot` use AVX-512, after which some CPUs lose a quarter.
        return not math.isfinite(np.einsum("i->", values.ravel()))
    with tf.init_scope(), _internals.stop_recording(), _internals.unchecked():
        return not cmath.isfinite(tf.reduce_sum(widen(x)).numpy())


def may_be_zero(x: tf.Tensor) -> bool:
    values = _internals.host_array(x)
    return values is None or not values.all()
