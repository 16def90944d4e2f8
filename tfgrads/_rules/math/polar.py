"""Angles, magnitudes and the parts of complex numbers. At the origin each slope is 0."""

import tensorflow as tf

from tfgrads._core.ops import ALL, FIRST, Kinks, describe, within
from tfgrads._core.rules.absorbing import over, times
from tfgrads._core.rules.declare import Partial, Partials, elementwise, minus
from tfgrads._core.tensors.selection import replace_where
from tfgrads._numerics.special.quadratic import direction


@elementwise("Complex", holomorphic=False, linear=ALL)
def from_parts() -> Partials:
    """Sums over broadcast axes from static shapes."""
    return tf.math.real, tf.math.imag


@elementwise("Atan2", kinks=Kinks.AT_ZERO)
def atan2(y: tf.Tensor, x: tf.Tensor) -> tuple[Partial, Partial]:
    """No overflow for tiny, huge or half-precision arguments; 0 at the origin."""
    size = tf.stop_gradient(tf.maximum(tf.abs(x), tf.abs(y)))
    shrink = tf.math.divide_no_nan(tf.constant(1, x.dtype), size)  # 0 at the origin and infinity.
    u, v = (tf.raw_ops.MulNoNan(x=z, y=shrink) for z in (x, y))
    weight = tf.math.divide_no_nan(shrink, tf.square(u) + tf.square(v))
    return (lambda g: times(u * weight, g)), minus(lambda g: times(v * weight, g))


@elementwise("Angle", holomorphic=False, kinks=Kinks.UNKNOWN)
def angle(z: tf.Tensor) -> Partial:
    """Right under XLA and for tiny or huge values; 0 at the origin."""
    in_imaginary, in_real = atan2(tf.math.imag(z), tf.math.real(z))
    return lambda g: tf.complex(in_real(g), in_imaginary(g))


@elementwise("ComplexAbs", holomorphic=False, kinks=Kinks.AT_ZERO)
def magnitude(z: tf.Tensor) -> Partial:
    """Right for tiny and huge values; selections absorb."""
    cos, sin, _ = direction(tf.math.real(z), tf.math.imag(z))
    return lambda g: tf.complex(times(cos, g), times(sin, g))


@elementwise("Sign", holomorphic=False, widened=False, bounds=within(-1, 1), kinks=Kinks.AT_ZERO)
def sign(z: tf.Tensor) -> Partial:
    """Differentiates z / |z| for complex values, where stock gives 0."""
    if not z.dtype.is_complex:
        return tf.zeros_like
    cos, sin, radius = direction(tf.math.real(z), tf.math.imag(z))
    radius = replace_where(tf.equal(radius, 0), radius, 1)

    def partial(g: tf.Tensor) -> tf.Tensor:
        turn = over(times(cos, tf.math.imag(g)) - times(sin, tf.math.real(g)), radius)
        return tf.complex(-times(sin, turn), times(cos, turn))

    return partial


describe("Real", "Imag", "Conj", elementwise=True, linear=FIRST)
