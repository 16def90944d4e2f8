"""Gradients that are `IndexedSlices`: making them, and summing them into a dense tensor."""

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient
from tfgrads._core.dimensions import Dimensions
from tfgrads._core.precision import HALF, narrow, widen


def densify(g: Gradient) -> tf.Tensor:
    """The dense form of a gradient. Half-precision slices are added in float32."""
    if not isinstance(g, tf.IndexedSlices):
        return g
    if g.dtype not in HALF:
        return tf.convert_to_tensor(g)
    wide = tf.IndexedSlices(widen(g.values), g.indices, g.dense_shape)
    return narrow(tf.convert_to_tensor(wide), g.dtype)


def row_slices(values: tf.Tensor, rows: tf.Tensor, shape: Dimensions) -> Gradient:
    """The gradient that adds `values[i]` to row `rows[i]`, as sparse as its consumer allows.

    The shape's dtype does not follow the rows', because a `tf.cond` reconciles only the latter.
    """
    rows, shape = as_index(rows), tf.convert_to_tensor(shape)
    if not tf.executing_eagerly() and not tf.inside_function():
        # Version 1 control flow merges each component from whichever branch produces it, and
        # constants are produced in a branch that is not taken too.
        with tf.control_dependencies([values]):
            rows, shape = tf.identity(rows), tf.identity(shape)
    return (_HalfSlices if values.dtype in HALF else tf.IndexedSlices)(values, rows, shape)


def as_index(indices: tf.Tensor) -> tf.Tensor:
    """Indices in a dtype that the scatter and segment kernels take."""
    return indices if indices.dtype in (tf.int32, tf.int64) else tf.cast(indices, tf.int32)


def is_forward_mode(g: Gradient) -> bool:
    """Whether forward mode is transposing the rule, which it cannot do for `IndexedSlices`."""
    return tf.is_symbolic_tensor(g) and "unused_forwardprop_aid" in g.name


class _HalfSlices(tf.IndexedSlices):
    """Slices that `tf.convert_to_tensor` adds in float32, in stock's rules and users' code too."""


tf.register_tensor_conversion_function(
    _HalfSlices,
    lambda g, dtype=None, name=None, as_ref=False: tf.convert_to_tensor(densify(g), dtype),
    priority=99,  # Ahead of the conversion for all `IndexedSlices`.
)
