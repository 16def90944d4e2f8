"""The Jacobian of a running product, applied from either side.

Dividing the running products by each element is the fastest way, and is taken where it is right.
Zeros take a linear recurrence, and all else `wide_products`. Each way runs
in float64, with an error of length · eps of the sum of the terms' sizes (Higham, "Accuracy and
Stability of Numerical Algorithms", chapters 3 and 4).
"""

import math

import numpy as np
import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.tensors.control import either, traced_once
from tfgrads._core.tensors.dimensions import dimensions, reshape
from tfgrads._core.tensors.precision import in_double
from tfgrads._internals import host_array
from tfgrads._numerics.reductions.chains import Chain, Scan, by_doubling, rolled
from tfgrads._numerics.reductions.products import curvature
from tfgrads._numerics.reductions.wide_products import wide_jacobian_times

_ops = tf.raw_ops
# Running products are scaled up by this, so that they outlast the results that are made from them.
_BOOST = 2.0**400
_LARGEST_BOOSTED = 2.0**800
# Dividing by an element within 2 ** ± this leaves most of the range of float64.
_MODERATE_BITS = 128
# A product below this, over such an element, is 64 bits below the smallest float64.
_LOG_NEGLIGIBLE = -(1022 + _MODERATE_BITS + 64) * math.log(2)
# Beyond this many elements, bounding their products in NumPy costs more time than it saves.
_MOST_TO_INSPECT = 10_000


def jacobian_times(x: tf.Tensor, v: tf.Tensor, scan: Scan, transposed: bool) -> tf.Tensor:
    """J v or Jᵀ v, for the Jacobian J of the running products of x."""
    is_tame, scan = products_stay_within(x, bits=500), scan._replace(axis=localize(scan.axis))

    def value(x: tf.Tensor, v: tf.Tensor) -> Tensors:
        if is_tame:
            return [tf.cast(_tame_value(in_double(x), in_double(v), scan, transposed), x.dtype)]
        vector = scan.from_outputs(v) if transposed else scan.from_inputs(v)
        result = _value(scan.from_inputs(x, 1), vector, step=scan.step, transposed=transposed)
        return [scan.to_inputs(result, x) if transposed else reshape(result, dimensions(x))]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        x, v = map(tf.math.conj, inputs)
        u = tf.convert_to_tensor(upstream[0])
        g, direction = (v, u) if transposed else (u, v)
        factors = scan.from_inputs(x, 1)
        in_x = curvature(
            factors, scan.from_outputs(g), scan.from_inputs(direction), scan.chain(factors)
        )
        return scan.to_inputs(in_x, x), jacobian_times(x, u, scan, not transposed)

    return attach(value, [x, v], pullback)[0]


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


def _tame_value(x: tf.Tensor, v: tf.Tensor, scan: Scan, transposed: bool) -> tf.Tensor:
    products = scan.run(_ops.Cumprod, x)
    if transposed:
        return _ops.RealDiv(x=scan.run(_ops.Cumsum, _ops.Mul(x=products, y=v), backward=True), y=x)
    return _ops.Mul(x=products, y=scan.run(_ops.Cumsum, _ops.RealDiv(x=v, y=x)))


@traced_once
def _value(x: tf.Tensor, v: tf.Tensor, *, step: int, transposed: bool) -> tf.Tensor:
    dtype, size = x.dtype, tf.abs(x)
    x, v = in_double(x), in_double(v)
    chain, reverse = Chain.of_length(tf.shape(x)[1], step), step < 0
    windows = 3 if size.dtype == tf.float64 else 1
    in_any_range = lambda: wide_jacobian_times(x, v, chain, transposed, windows)
    if dtype.is_complex:  # A GPU has no complex scans, and a conditional keeps to one device.
        return tf.cast(in_any_range(), dtype)
    boosted = tf.math.cumprod(tf.where(chain.starts, x * _BOOST, x), 1, reverse=reverse)

    def by_division() -> tf.Tensor:
        if transposed:
            return tf.cumsum(v * boosted, 1, reverse=not reverse) / x * (1 / _BOOST)
        return tf.cumsum(v / x, 1, reverse=reverse) * boosted * (1 / _BOOST)

    def by_recurrences() -> tf.Tensor:
        multiply = lambda x, y: _ops.MulNoNan(x=y, y=x)  # x is finite, and its zeros absorb.
        before = chain.previous(tf.math.cumprod(x, 1, reverse=reverse), 1)
        if transposed:
            after = by_doubling(multiply, rolled(chain.restarted(x), -step), v, -step)
            return multiply(before, after)
        return by_doubling(multiply, chain.restarted(x), multiply(before, v), step)

    without_division = lambda: either(_double_has_the_range(size), by_recurrences, in_any_range)
    can_divide = _can_divide(size, tf.abs(boosted), reverse)
    return tf.cast(either(can_divide, by_division, without_division), dtype)


def _can_divide(size: tf.Tensor, boosted_size: tf.Tensor, reverse: bool) -> tf.Tensor:
    """Whether the elements are moderate, and no product overflows or returns from underflow."""
    underflowed = tf.equal(boosted_size, 0)
    wide = in_double(size)
    is_moderate = (wide > 2.0**-_MODERATE_BITS) & (wide < 2.0**_MODERATE_BITS)
    in_range = tf.reduce_all(is_moderate & (boosted_size < _LARGEST_BOOSTED))

    def stays_negligible() -> tf.Tensor:
        logarithms = tf.cumsum(in_double(tf.math.log(size)), 1, reverse=reverse)
        return ~tf.reduce_any(underflowed & (logarithms > _LOG_NEGLIGIBLE))

    return either(in_range & tf.reduce_any(underflowed), stays_negligible, lambda: in_range)


def _double_has_the_range(size: tf.Tensor) -> tf.Tensor:
    """Whether a product that underflows in float64 can never grow back into the input's range."""
    headroom = float(np.finfo(size.dtype.as_numpy_dtype).tiny) / np.finfo(np.float64).tiny
    size = in_double(size)
    growth = tf.reduce_prod(tf.where(size < 1, tf.ones_like(size), size), 1)
    return tf.reduce_all(growth <= math.sqrt(headroom))
