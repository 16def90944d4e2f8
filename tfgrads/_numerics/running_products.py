"""The Jacobian of a running product along the middle of three axes, applied from either side.

Dividing the running products by each element is the fastest way, and is taken where it is right.
Elsewhere the two recurrences of `products.curvature` run, in an arithmetic of enough range.
"""

import math

import numpy as np
import tensorflow as tf

from tfgrads._core.control import either
from tfgrads._core.custom import Tensors, attach
from tfgrads._numerics.arithmetics import (
    MODERATE_BITS,
    PLAIN,
    UNBOUNDED,
    Arithmetic,
    in_double,
    is_moderate,
)
from tfgrads._numerics.chains import Chain, by_doubling, traced_once
from tfgrads._numerics.products import curvature

# Products start from BOOST, so that they underflow long after they have ceased to count.
_BOOST = 2.0**400
_LARGEST_BOOSTED = 2.0**800
# A product below this, over a moderate element, is 64 bits below the smallest float64.
_LOG_NEGLIGIBLE = -(1022 + MODERATE_BITS + 64) * math.log(2)


def jacobian_times(x: tf.Tensor, v: tf.Tensor, step: int, transposed: bool) -> tf.Tensor:
    """J v or Jᵀ v, for the Jacobian J of the products that run along x in direction `step`."""

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        x, v = map(tf.math.conj, inputs)
        u = tf.convert_to_tensor(upstream[0])
        g, direction = (v, u) if transposed else (u, v)
        in_x = curvature(x, g, direction, Chain.of_length(tf.shape(x)[1], step))
        return in_x, jacobian_times(x, u, step, not transposed)

    return attach(lambda *x: [_value(*x, step=step, transposed=transposed)], [x, v], pullback)[0]


@traced_once
def _value(x: tf.Tensor, v: tf.Tensor, *, step: int, transposed: bool) -> tf.Tensor:
    dtype, size = x.dtype, tf.abs(x)
    x, v = in_double(x), in_double(v)
    chain, reverse = Chain.of_length(tf.shape(x)[1], step), step < 0
    boosted = tf.math.cumprod(tf.where(chain.starts, x * _BOOST, x), 1, reverse=reverse)

    def by_division() -> tf.Tensor:
        if transposed:
            return tf.cumsum(v * boosted, 1, reverse=not reverse) / x * (1 / _BOOST)
        return tf.cumsum(v / x, 1, reverse=reverse) * boosted * (1 / _BOOST)

    def by_recurrences(arithmetic: Arithmetic) -> tf.Tensor:
        multiply, _, lift, lower = arithmetic
        before = by_doubling(arithmetic, lift(chain.previous(x)), lift(chain.units(x)), step)
        if transposed:
            after = by_doubling(arithmetic, lift(chain.reversed().previous(x)), lift(v), -step)
            return lower(multiply(before, after))
        changes = multiply(before, lift(v))
        return lower(by_doubling(arithmetic, lift(chain.restarted(x)), changes, step))

    def without_division() -> tf.Tensor:
        in_range = _double_has_the_range(size)
        return either(in_range, lambda: by_recurrences(PLAIN), lambda: by_recurrences(UNBOUNDED))

    can_divide = _can_divide(size, tf.abs(boosted), reverse)
    return tf.cast(either(can_divide, by_division, without_division), dtype)


def _can_divide(size: tf.Tensor, boosted_size: tf.Tensor, reverse: bool) -> tf.Tensor:
    """Whether the elements are moderate, and no product overflows or returns from underflow."""
    underflowed = tf.equal(boosted_size, 0)
    in_range = tf.reduce_all(is_moderate(in_double(size)) & (boosted_size < _LARGEST_BOOSTED))

    def stays_negligible() -> tf.Tensor:
        logarithms = tf.cumsum(in_double(tf.math.log(size)), 1, reverse=reverse)
        return ~tf.reduce_any(underflowed & (logarithms > _LOG_NEGLIGIBLE))

    return either(in_range & tf.reduce_any(underflowed), stays_negligible, lambda: in_range)


def _double_has_the_range(size: tf.Tensor) -> tf.Tensor:
    """Whether no stretch of elements can lift what underflows in float64 into their own range."""
    headroom = float(np.finfo(size.dtype.as_numpy_dtype).tiny) / np.finfo(np.float64).tiny
    size = in_double(size)
    growth = tf.reduce_prod(tf.where(size < 1, tf.ones_like(size), size), 1)
    return tf.reduce_all(growth <= math.sqrt(headroom))
