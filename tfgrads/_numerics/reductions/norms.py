"""The gradient of a Euclidean norm whose squares may overflow or underflow.

Out of range, each group is scaled by its largest element first (Higham, "Accuracy and Stability of
Numerical Algorithms", chapter 27). The error is that of the sum of squares, at most size · eps.
"""

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.absorbing import over, times, times_guard
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import replace_where
from tfgrads._numerics.reductions.groups import Axes

# Squares that underflow are lost in the rounding of a norm above this, in float32 and in float64.
_SMALLEST_TRUSTED_NORM = 1e-12


def norm_gradient(x: tf.Tensor, norm: tf.Tensor, g: tf.Tensor, axes: Axes) -> tf.Tensor:
    """g · x / ‖x‖, and 0 where the norm is 0. g is real, as is `norm`, which the op computed."""

    def value(x: tf.Tensor, g: tf.Tensor) -> Tensors:
        directly = lambda: tf.raw_ops.RealDiv(x=x, y=axes.spread(tf.cast(norm, x.dtype)))
        is_trusted = tf.reduce_all(is_finite(norm) & (norm > _SMALLEST_TRUSTED_NORM))
        direction = either(is_trusted, directly, lambda: _polar(x, axes)[0])
        return [times(direction, axes.spread(tf.cast(g, x.dtype)))]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        (x, g), u = inputs, tf.convert_to_tensor(upstream[0])
        direction, length, scale = _polar(x, axes)
        along = axes.sum(tf.math.real(times(tf.math.conj(direction), u)))
        across = u - times(axes.spread(tf.cast(along, x.dtype)), direction)
        is_origin = tf.equal(scale, 0)
        bend = replace_where(is_origin, over(over(g, length), replace_where(is_origin, scale, 1)))
        return times_guard(axes.spread(tf.cast(bend, x.dtype)), across), along

    return attach(value, [x, g], pullback)[0]


def _polar(x: tf.Tensor, axes: Axes) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The unit vector of each group, and its norm as a length times a constant scale."""
    parts = [tf.math.real(x), tf.math.imag(x)] if x.dtype.is_complex else [x]
    scale = tf.stop_gradient(axes.max(tf.maximum(tf.abs(parts[0]), tf.abs(parts[-1]))))
    scale = tf.maximum(scale, 0)  # The largest of no elements is −∞.
    is_origin = tf.equal(scale, 0)
    parts = [part / axes.spread(replace_where(is_origin, scale, 1)) for part in parts]
    squares = axes.sum(tf.add_n([tf.square(part) for part in parts]))
    length = tf.sqrt(squares + tf.cast(is_origin, scale.dtype))
    parts = [part * axes.spread(replace_where(is_origin, 1 / length)) for part in parts]
    return tf.complex(*parts) if x.dtype.is_complex else parts[0], length, scale
