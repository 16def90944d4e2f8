"""Three arithmetics for scans, each slower and harder to upset than the one before."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.absorbing import masked_product


class Arithmetic(NamedTuple):
    """Numbers are tensors or tuples of them. `lift` makes them of a tensor; `lower` undoes that."""

    multiply: Callable[[Any, Any], Any]
    add: Callable[[Any, Any], Any] = tf.add
    lift: Callable[[tf.Tensor], Any] = lambda x: x
    lower: Callable[[Any], tf.Tensor] = lambda x: x


class _Unbounded(NamedTuple):
    """mantissa · BASE ** exponent, with a mantissa within a factor √BASE of 1 if it can be."""

    mantissa: tf.Tensor
    exponent: tf.Tensor


_BASE = 2.0**500
MODERATE_BITS = 128


def in_double(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64)


def is_moderate(size: tf.Tensor) -> tf.Tensor:
    """Whether dividing by a number of this size leaves most of the range of float64."""
    return (size > 2.0**-MODERATE_BITS) & (size < 2.0**MODERATE_BITS)


def _lift(x: tf.Tensor) -> _Unbounded:
    return _normalized(*_normalized(x, tf.zeros_like(x, tf.float64)))


def _lower(x: _Unbounded) -> tf.Tensor:
    return _shifted(x.mantissa, x.exponent, furthest=3)


def _multiply(x: _Unbounded, y: _Unbounded) -> _Unbounded:
    return _normalized(masked_product(x.mantissa, y.mantissa), x.exponent + y.exponent)


def _add(x: _Unbounded, y: _Unbounded) -> _Unbounded:
    x_leads = tf.equal(y.mantissa, 0) | (tf.not_equal(x.mantissa, 0) & (x.exponent > y.exponent))
    exponent = tf.where(x_leads, x.exponent, y.exponent)
    terms = [_shifted(term.mantissa, term.exponent - exponent, furthest=2) for term in (x, y)]
    return _normalized(tf.add(*terms), exponent)


def _normalized(mantissa: tf.Tensor, exponent: tf.Tensor) -> _Unbounded:
    size = tf.abs(mantissa)
    large, small = size > _BASE**0.5, (size < _BASE**-0.5) & (size > 0)
    excess = tf.cast(large, tf.float64) - tf.cast(small, tf.float64)
    return _Unbounded(_shifted(mantissa, -excess, furthest=1), exponent + excess)


def _shifted(x: tf.Tensor, by: tf.Tensor, furthest: int) -> tf.Tensor:
    """x · BASE ** by, exactly and a factor at a time, with `by` clipped to ±furthest."""
    up, down, one = (tf.constant(factor, x.dtype) for factor in (_BASE, 1 / _BASE, 1))
    for done in range(furthest):
        x *= tf.where(by > done, up, tf.where(by < -done, down, one))
    return x


# A zero in the first factor absorbs. That is all that it takes while first factors are finite.
PLAIN = Arithmetic(lambda x, y: tf.raw_ops.MulNoNan(x=y, y=x))
# A zero in either factor absorbs.
ABSORBING = Arithmetic(masked_product)
# Zeros absorb, and nothing overflows or underflows before `lower`. For float64 and complex128.
UNBOUNDED = Arithmetic(_multiply, _add, _lift, _lower)
