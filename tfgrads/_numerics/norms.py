"""The gradient of a Euclidean norm whose squares may overflow or underflow."""

import tensorflow as tf

from tfgrads._core.absorbing import is_finite, over, times, zero_where
from tfgrads._core.control import either
from tfgrads._core.custom import Tensors, attach
from tfgrads._numerics.groups import Axes

# Squares that underflow are lost in the rounding of a norm above this, in float32 and in float64.
_SMALLEST_TRUSTED_NORM = 1e-12


def norm_gradient(x: tf.Tensor, norm: tf.Tensor, g: tf.Tensor, axes: Axes) -> tf.Tensor:
    """g · x / ‖x‖, and 0 where the norm is 0. g is real, as is `norm`, which the op computed."""

    def value(x: tf.Tensor, g: tf.Tensor) -> Tensors:
        ratio = g / norm
        is_in_range = is_finite(ratio) & (tf.not_equal(ratio, 0) | tf.equal(g, 0))
        is_trusted = is_in_range & is_finite(norm) & (norm > _SMALLEST_TRUSTED_NORM)
        directly = lambda: x * axes.spread(tf.cast(ratio, x.dtype))
        rescaled = lambda: times(axes.spread(tf.cast(g, x.dtype)), _polar(x, axes)[0])
        return [either(tf.reduce_all(is_trusted), directly, rescaled)]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        (x, g), u = inputs, tf.convert_to_tensor(upstream[0])
        direction, length, scale = _polar(x, axes)
        along = axes.sum(tf.math.real(times(tf.math.conj(direction), u)))
        across = u - times(axes.spread(tf.cast(along, x.dtype)), direction)
        bend = zero_where(tf.equal(scale, 0), over(over(g, length), _one_for_zero(scale)))
        return times(axes.spread(tf.cast(bend, x.dtype)), across), along

    return attach(value, [x, g], pullback)[0]


def _polar(x: tf.Tensor, axes: Axes) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The unit vector of each group, and its norm as a length times a constant scale."""
    parts = [tf.math.real(x), tf.math.imag(x)] if x.dtype.is_complex else [x]
    scale = tf.stop_gradient(axes.max(tf.maximum(tf.abs(parts[0]), tf.abs(parts[-1]))))
    scale = tf.maximum(scale, 0)  # The largest of no elements is −∞.
    is_origin = tf.equal(scale, 0)
    parts = [part / axes.spread(_one_for_zero(scale)) for part in parts]
    squares = axes.sum(tf.add_n([tf.square(part) for part in parts]))
    length = tf.sqrt(squares + tf.cast(is_origin, scale.dtype))
    parts = [part * axes.spread(zero_where(is_origin, 1 / length)) for part in parts]
    return tf.complex(*parts) if x.dtype.is_complex else parts[0], length, scale


def _one_for_zero(x: tf.Tensor) -> tf.Tensor:
    return x + tf.cast(tf.equal(x, 0), x.dtype)
