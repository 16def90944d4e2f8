"""Angles, magnitudes and the parts of complex numbers. At the origin each slope is 0."""

import tensorflow as tf

from tfgrads._core.absorbing import over, times, zero_where
from tfgrads._core.declare import Partial, Partials, elementwise
from tfgrads._numerics.quadratic import direction


@elementwise("Complex", holomorphic=False)
def from_parts() -> Partials:
    """Sums over broadcast axes from static shapes."""
    return tf.math.real, tf.math.imag


@elementwise("Atan2")
def atan2(y: tf.Tensor, x: tf.Tensor) -> tuple[Partial, Partial]:
    """No overflow for tiny, huge or half-precision arguments; 0 at the origin."""
    u, v, scale, origin = direction(x, y)

    def slope(numerator: tf.Tensor) -> tf.Tensor:
        return zero_where(origin, numerator / (u * u + v * v) / scale)

    return (lambda g: times(slope(u), g)), (lambda g: times(slope(-v), g))


@elementwise("Angle", holomorphic=False)
def angle(z: tf.Tensor) -> Partial:
    """Right under XLA and for tiny or huge values; 0 at the origin."""
    in_imaginary, in_real = atan2(tf.math.imag(z), tf.math.real(z))
    return lambda g: tf.complex(in_real(g), in_imaginary(g))


@elementwise("ComplexAbs", holomorphic=False)
def magnitude(z: tf.Tensor) -> Partial:
    """Right for tiny and huge values; zeros absorb."""
    cos, sin, _ = _polar(z)
    return lambda g: tf.complex(times(cos, g), times(sin, g))


@elementwise("Sign", holomorphic=False, widened=False)
def sign(z: tf.Tensor) -> Partial:
    """Differentiates z / |z| for complex values, where stock gives 0."""
    if not z.dtype.is_complex:
        return tf.zeros_like
    cos, sin, radius = _polar(z)

    def partial(g: tf.Tensor) -> tf.Tensor:
        turn = over(times(cos, tf.math.imag(g)) - times(sin, tf.math.real(g)), radius)
        return tf.complex(-times(sin, turn), times(cos, turn))

    return partial


def _polar(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The cosine and sine of z's angle, and its radius; (0, 0, 1) at the origin."""
    u, v, scale, origin = direction(tf.math.real(z), tf.math.imag(z))
    length = tf.sqrt(u * u + v * v)
    return zero_where(origin, u / length), zero_where(origin, v / length), length * scale
