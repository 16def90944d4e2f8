"""The chain rule's product, in which an exact zero absorbs infinity and NaN from either side.

Only NaN results differ from the plain product's, so every finite derivative of it is the same.
Eagerly, a look at the plain result tells whether it needs masks. In a graph, `provenance` does.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.bounds import ZERO, Origin
from tfgrads._core.rules import masks
from tfgrads._core.rules.provenance import assume, known

_ops = tf.raw_ops
Product = Callable[[], tf.Tensor]


class _Absorb(enum.Enum):
    ALWAYS = enum.auto()
    AS_STOCK = enum.auto()
    NEVER = enum.auto()


class _Setting(threading.local):
    absorb = _Absorb.ALWAYS  # The class attribute is the process's; a thread may shadow it.


_setting = _Setting()


def set_absorbing(absorbs: bool) -> None:
    """If not, zeros absorb only where they do in stock's kernels."""
    _Setting.absorb = _Absorb.ALWAYS if absorbs else _Absorb.AS_STOCK


def setting() -> enum.Enum:
    """Where zeros absorb in this thread, which a kept trace depends on."""
    return _setting.absorb


@contextlib.contextmanager
def absorbing_in_this_thread(absorbs: bool) -> Iterator[None]:
    """If not, zeros absorb nowhere, which shows where they would have."""
    before = dict(vars(_setting))
    _setting.absorb = _Absorb.ALWAYS if absorbs else _Absorb.NEVER
    try:
        yield
    finally:
        vars(_setting).clear()
        vars(_setting).update(before)


def times(slope: tf.Tensor, g: tf.Tensor, source: tf.Tensor | None = None) -> tf.Tensor:
    """slope · g, and 0 wherever either is 0. The upstream gradient comes second.

    Pass `source` if g is that times a factor which is finite wherever this slope is 0.
    """
    return _times(slope, g, _mask_after(source, masks.two_sided_product))


def times_saturating(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """`times` with a cheaper mask, for a slope that is 0 only where its own derivatives are."""
    return _times(slope, g, masks.saturating_product)


def times_steep(slope: tf.Tensor, g: tf.Tensor, source: tf.Tensor | None = None) -> tf.Tensor:
    """`times_saturating`, for the slopes that a zero g absorbs in stock's kernels too."""
    if _setting.absorb is _Absorb.AS_STOCK:
        return masks.one_sided_product(slope, g)
    return _times(slope, g, _mask_after(source, masks.saturating_product))


def over(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y, and 0 wherever g is 0 or y is infinite."""
    plain = lambda: _ops.RealDiv(x=g, y=y)
    if tf.executing_eagerly() or g.dtype.is_complex:
        return unless_nan(plain, lambda: masks.quotient(g, y))
    if _setting.absorb is not _Absorb.ALWAYS or known(y).is_ordinary or known(g).is_ordinary:
        return _as_gradient(plain(), g)
    return times_saturating(_ops.Reciprocal(x=y), g)


def fused(
    kernel: Callable[[tf.Tensor], tf.Tensor],
    like: tf.Tensor,
    g: tf.Tensor,
    absorbing: Product,
    *,
    is_gate: bool = False,
) -> tf.Tensor:
    """`kernel(g)`, which multiplies by a slope in `like`'s shape, wherever it needs no mask.

    A gate's slope is 0 or 1 whatever its input, so only g can need one.
    """
    if not (
        masks.have_one_static_shape(like, g) or (is_gate and like.shape.is_compatible_with(g.shape))
    ):
        return absorbing()
    if tf.executing_eagerly() or _setting.absorb is not _Absorb.ALWAYS:
        return unless_nan(lambda: kernel(g), absorbing)
    if known(g).is_ordinary or (is_gate and known(g).is_finite):
        return _as_gradient(kernel(g), g)
    return absorbing()


def unless_nan(plain: Product, absorbing: Product) -> tf.Tensor:
    """Choose between two forms of a product that agree wherever the plain one is not NaN."""
    if _setting.absorb is not _Absorb.ALWAYS:
        return plain()
    if tf.executing_eagerly():
        result = plain()
        if _is_free_of_nan(result):
            return result
    return absorbing()


def masked_product(
    slope: tf.Tensor, g: tf.Tensor, mask: masks.Mask = masks.two_sided_product
) -> tf.Tensor:
    """`times`, whatever the setting, and for two factors either of which may be the gradient."""
    if tf.executing_eagerly():
        plain = _ops.Mul(x=g, y=slope)
        return plain if _is_free_of_nan(plain) else mask(slope, g)
    of_slope, of_g = known(slope), known(g)
    if of_slope.is_ordinary or of_g.is_ordinary:
        return _ops.Mul(x=g, y=slope)
    if of_g.is_finite:
        result = masks.one_sided_product(slope, g)
    elif of_slope.origin == Origin.CONSTANT:
        result = masks.one_sided_product(g, slope)
    else:
        result = mask(slope, g)
    return assume(result, ZERO) if ZERO in (of_slope, of_g) else result


def is_ordinary_constant(x: tf.Tensor) -> bool:
    """Whether x is known now to be a real scalar that is finite and not zero."""
    return _internals.static_shape(x) == () and known(x).is_ordinary


def _times(slope: tf.Tensor, g: tf.Tensor, mask: masks.Mask) -> tf.Tensor:
    if _setting.absorb is not _Absorb.ALWAYS:
        return _ops.Mul(x=g, y=slope)
    result = masked_product(slope, g, mask)
    return result if tf.executing_eagerly() else _as_gradient(result, g)


def _mask_after(source: tf.Tensor | None, mask: masks.Mask) -> masks.Mask:
    is_finite = tf.is_symbolic_tensor(source) and known(source).is_finite
    return masks.one_sided_product if is_finite else mask


def _as_gradient(result: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """Data that is not finite spoils a finite gradient only where it spoils the loss as well."""
    if known(g).is_finite and known(result).origin == Origin.DATA:
        return assume(result, known(result)._replace(origin=Origin.SMOOTH))
    return result


def _is_free_of_nan(x: tf.Tensor) -> bool:
    values = _internals.host_array(x)
    if values is None:
        return False
    if values.dtype in _VECTORIZED:
        # `sum` is slower, and `max` and `dot` use AVX-512, after which some CPUs lose a quarter.
        return not math.isnan(np.einsum("i->", values.ravel()))
    return not _ops.NotEqual(x=x, y=x).numpy().any()


_VECTORIZED = (np.dtype(np.float32), np.dtype(np.float64))
