"""The chain rule's product, in which an exact zero absorbs infinity and NaN from either side.

Only NaN results differ from the plain product's, so every finite derivative of it is the same.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.predicates import (
    is_finite_real,
    is_inf,
    is_nan,
    is_nonzero,
    logical_and,
    logical_not,
    logical_or,
)

_ops = tf.raw_ops


class _Setting(threading.local):
    absorbs = True  # The class attribute is the process's setting; a thread may shadow it.


_setting = _Setting()


def set_absorbing(absorbs: bool) -> None:
    _Setting.absorbs = absorbs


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


def times_saturating(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """`times` with a cheaper mask, for a slope in g's shape that is 0 only where it is flat."""
    if g.dtype.is_complex:
        return times(slope, g)

    def masked() -> tf.Tensor:
        return _ops.MulNoNan(x=slope, y=_ops.Select(condition=is_nonzero(slope), x=g, y=slope))

    return unless_nan(lambda: _ops.Mul(x=g, y=slope), masked)


def over(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y, and 0 wherever g is 0 or y is infinite."""
    if is_ordinary_constant(y):
        return _ops.RealDiv(x=g, y=y)
    return unless_nan(lambda: _ops.RealDiv(x=g, y=y), lambda: _masked_quotient(g, y))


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
    if g.dtype.is_complex:  # Stock's rule for MulNoNan does not conjugate.
        g = keep_where(is_finite(g) | tf.not_equal(slope, 0), g)
        return g * keep_where(is_finite(slope) | tf.not_equal(g, 0), slope)
    if _is_broadcast_against(slope, g):  # Split the small factor, and leave the large one unmasked.
        finite, one = is_finite_real(slope), filled_like(slope, 1)
        g = _ops.MulNoNan(x=g, y=_ops.Select(condition=finite, x=slope, y=one))
        return _ops.MulNoNan(x=_ops.Select(condition=finite, x=one, y=slope), y=g)
    keep = logical_or(is_finite_real(g), is_nonzero(slope))
    if _have_one_static_shape(slope, g):
        g = _ops.Select(condition=keep, x=g, y=slope)  # Where it is chosen, the slope is 0.
    else:
        g = _ops.MulNoNan(x=g, y=_ops.Cast(x=keep, DstT=g.dtype))
    return _ops.MulNoNan(x=slope, y=g)


def keep_where(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return _ops.SelectV2(condition=condition, t=x, e=0)


def zero_where(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return _ops.SelectV2(condition=condition, t=tf.constant(0, x.dtype), e=x)


def one_where(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, tf.constant(1, x.dtype), x)


def filled_like(x: tf.Tensor, value: float) -> tf.Tensor:
    """Unlike OnesLike, this leaves no control edge on x, which would keep x from being fused."""
    shape = _internals.static_shape(x)
    if shape is None or None in shape:
        return tf.fill(tf.shape(x, tf.int64), tf.constant(value, x.dtype))
    return tf.constant(value, x.dtype, shape)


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


def _masked_quotient(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if g.dtype.is_complex:
        infinite = tf.math.is_inf(tf.math.real(y)) | tf.math.is_inf(tf.math.imag(y))
        absorbed = infinite | ((tf.equal(y, 0) | ~is_finite(y)) & tf.equal(g, 0))
        return zero_where(absorbed, g) / tf.where(absorbed, tf.ones_like(y), y)
    quotient = _ops.RealDiv(x=g, y=y)
    absorbs = logical_or(logical_not(is_nonzero(g)), is_inf(y))
    absorbed = logical_and(absorbs, is_nan(quotient))
    return _ops.Select(condition=absorbed, x=filled_like(quotient, 0), y=quotient)


def _have_one_static_shape(x: tf.Tensor, y: tf.Tensor) -> bool:
    shape = _internals.static_shape(x)
    return shape is not None and None not in shape and shape == _internals.static_shape(y)


def _is_broadcast_against(x: tf.Tensor, other: tf.Tensor) -> bool:
    """Whether x is known to be broadcast along an axis of the other tensor."""
    small, large = _internals.static_shape(x), _internals.static_shape(other)
    if small is None or large is None:
        return False
    sizes = itertools.zip_longest(reversed(small), reversed(large), fillvalue=1)
    return any(size == 1 and full != 1 for size, full in sizes)


_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_VECTORIZED = (np.dtype(np.float32), np.dtype(np.float64))
