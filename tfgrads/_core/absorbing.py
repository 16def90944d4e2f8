"""The chain rule's product, in which an exact zero absorbs infinity and NaN from either side.

Only NaN results differ from the plain product's, so every finite derivative of it is the same.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfgrads import _internals

_ops = tf.raw_ops


class _Setting(threading.local):
    absorbs = True  # The class attribute is the process's setting; a thread may shadow it.


_setting = _Setting()


def set_absorbing(absorbs: bool) -> None:
    _Setting.absorbs = absorbs


def is_absorbing() -> bool:
    return _setting.absorbs


@contextlib.contextmanager
def absorbing_in_this_thread(absorbs: bool) -> Iterator[None]:
    before = dict(vars(_setting))
    _setting.absorbs = absorbs
    try:
        yield
    finally:
        vars(_setting).clear()
        vars(_setting).update(before)


def times(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """slope · g, and 0 wherever either is 0."""
    if is_ordinary_constant(slope):
        return _ops.Mul(x=g, y=slope)
    return unless_nan(lambda: _ops.Mul(x=g, y=slope), lambda: masked_product(slope, g))


def over(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y, and 0 wherever g is 0 or y is infinite."""
    if g.dtype.is_complex:
        return unless_nan(lambda: g / y, lambda: _masked_complex_quotient(g, y))
    quotient = _ops.RealDiv(x=g, y=y)
    if is_ordinary_constant(y):
        return quotient

    def masked() -> tf.Tensor:
        absorbed = _ops.LogicalOr(x=_ops.Equal(x=g, y=0), y=_ops.IsInf(x=y))
        return zero_where(_ops.LogicalAnd(x=absorbed, y=_ops.IsNan(x=quotient)), quotient)

    return unless_nan(lambda: quotient, masked)


def unless_nan(plain: Callable[[], tf.Tensor], absorbing: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Choose between two forms of a product that agree wherever the plain one is not NaN.

    Eagerly, a look at the plain result costs far less than the masks that it saves.
    """
    if not _setting.absorbs:
        return plain()
    if tf.executing_eagerly():
        result = plain()
        if _is_free_of_nan(result):
            return result
    return absorbing()


def masked_product(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """`times`, whatever the setting. A finite factor is never masked: its derivative counts."""
    g = keep_where(_ops.LogicalOr(x=is_finite(g), y=_ops.NotEqual(x=slope, y=0)), g)
    if g.dtype.is_complex:  # Stock's rule for MulNoNan does not conjugate.
        return g * keep_where(is_finite(slope) | tf.not_equal(g, 0), slope)
    return _ops.MulNoNan(x=slope, y=g)


def keep_where(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return _ops.SelectV2(condition=condition, t=x, e=0)


def zero_where(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return _ops.SelectV2(condition=condition, t=tf.constant(0, x.dtype), e=x)


def is_finite(x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_complex:
        return is_finite(tf.math.real(x)) & is_finite(tf.math.imag(x))
    return _ops.IsFinite(x=x)


def is_ordinary_constant(x: tf.Tensor) -> bool:
    """Whether x is known now to be a real scalar that is finite and not zero."""
    if _internals.static_shape(x) != () or not x.dtype.is_floating:
        return False
    if isinstance(x, _internals.EagerTensor):
        value = _internals.host_array(x)
    else:
        value = tf.make_ndarray(x.op.get_attr("value")) if x.op.type == "Const" else None
    # Kernels flush denormals to zero.
    return value is not None and _SMALLEST_NORMAL < abs(float(value)) < math.inf


def _is_free_of_nan(x: tf.Tensor) -> bool:
    values = _internals.host_array(x)
    if values is None:
        return False
    if values.dtype in _VECTORIZED and values.size:
        return not math.isnan(np.minimum.reduce(values, axis=None))
    return not _ops.NotEqual(x=x, y=x).numpy().any()


def _masked_complex_quotient(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    infinite = tf.math.is_inf(tf.math.real(y)) | tf.math.is_inf(tf.math.imag(y))
    singular = tf.equal(y, 0) | ~is_finite(y)
    absorbed = infinite | (singular & tf.equal(g, 0))
    return zero_where(absorbed, g) / tf.where(absorbed, tf.ones_like(y), y)


_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_VECTORIZED = (np.dtype(np.float32), np.dtype(np.float64))
