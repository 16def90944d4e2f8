"""The trigonometric and hyperbolic functions, and their inverses."""

import math

import tensorflow as tf

from tfgrads._core.ops import no_pole, within
from tfgrads._core.rules.absorbing import (
    logged,
    over,
    times,
    times_exponential,
    times_root,
    times_saturating,
    times_steep,
    times_value,
)
from tfgrads._core.rules.declare import Partial, elementwise
from tfgrads._core.tensors.precision import largest
from tfgrads._numerics.special import quadratic


@elementwise("Sin", bounds=within(-1, 1))
def sin(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_value(tf.cos(x), g)


@elementwise("Cos", bounds=within(-1, 1))
def cos(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_value(-tf.sin(x), g)


@elementwise("Tan")
def tan(x: tf.Tensor) -> Partial:
    """No overflow far from the real axis; selections absorb."""
    if x.dtype.is_complex:  # The slope has underflowed long before the cosine overflows.
        reach = 0.75 * math.log(largest(x.dtype))
        x = tf.complex(tf.math.real(x), tf.clip_by_value(tf.math.imag(x), -reach, reach))
    return lambda g: times_steep(tf.square(tf.math.reciprocal(tf.cos(x))), g)


@elementwise("Asin", root=True)
def asin(x: tf.Tensor) -> Partial:
    """No cancellation near ±1; takes complex values; selections absorb."""
    if not x.dtype.is_complex:
        return lambda g: times_root(quadratic.asin_slope(x), g)
    u, r = quadratic.shrunk(x)
    return lambda g: times(tf.math.rsqrt(quadratic.one_minus_square(u, r * r)) * r, g)


@elementwise("Acos", root=True)
def acos(x: tf.Tensor) -> Partial:
    """No cancellation near ±1; takes complex values; selections absorb."""
    return lambda g: -asin(x)(g)


@elementwise("Atan", bounds=no_pole, saturates=True)
def atan(x: tf.Tensor) -> Partial:
    """No overflow for large arguments, at any order; selections absorb."""
    if x.dtype.is_complex:
        return atanh(x * 1j)
    return lambda g: times_saturating(quadratic.atan_slope(x), g)


@elementwise("Sinh", overflows=True)
def sinh(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_exponential(tf.cosh(x), g)


@elementwise("Cosh", overflows=True)
def cosh(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_value(tf.sinh(x), g)


@elementwise("Asinh", bounds=no_pole)
def asinh(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: logged(over(g, tf.cosh(out)))


@elementwise("Acosh", root=True)
def acosh(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_root(tf.math.reciprocal(tf.sinh(out)), g)


@elementwise("Atanh")
def atanh(x: tf.Tensor) -> Partial:
    """No cancellation near ±1; selections absorb."""
    if not x.dtype.is_complex:
        return lambda g: times_steep(quadratic.atanh_slope(x), g)
    u, r = quadratic.shrunk(x)
    return lambda g: times(r / quadratic.one_minus_square(u, r * r) * r, g)
