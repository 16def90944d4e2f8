"""Gradients that are `IndexedSlices`: making them, and summing them into a dense tensor."""

import weakref
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.dimensions import Dimensions
from tfgrads._core.tensors.precision import HALF, narrow, widen
from tfgrads._internals import is_in_backward_function, is_tracing_forward_mode

# Those of ours that `tf.convert_to_tensor` adds in float32, in stock's rules and users' code too.
_half_slices = weakref.WeakSet[tf.IndexedSlices]()


def densify(g: Gradient) -> tf.Tensor:
    """The dense form of a gradient. Half-precision slices are added in float32."""
    if not isinstance(g, tf.IndexedSlices):
        return g
    if g.dtype not in HALF:
        return tf.convert_to_tensor(g)
    wide = tf.IndexedSlices(widen(g.values), g.indices, g.dense_shape)
    return narrow(tf.convert_to_tensor(wide), g.dtype)


def row_slices(values: tf.Tensor, rows: tf.Tensor, shape: Dimensions) -> Gradient:
    """The gradient that adds `values[i]` to row `rows[i]`.

    The shape's dtype does not follow the rows', because a `tf.cond` reconciles only the latter.
    """
    rows, shape = as_index(rows), tf.convert_to_tensor(shape)
    if not tf.executing_eagerly():
        # A backward function cannot return the forward graph's own tensors. And version 1
        # control flow merges each component from whichever branch has it, so a constant must
        # wait for the values, which only the branch that is taken has.
        with tf.control_dependencies([] if tf.inside_function() else [values]):
            rows, shape = tf.identity(rows), tf.identity(shape)
    slices = tf.IndexedSlices(values, rows, shape)
    if values.dtype in HALF:
        _half_slices.add(slices)
    return slices


def as_index(indices: tf.Tensor) -> tf.Tensor:
    """Indices in a dtype that the scatter and segment kernels take."""
    return indices if indices.dtype in (tf.int32, tf.int64) else tf.cast(indices, tf.int32)


def may_be_sparse(x: tf.Tensor) -> bool:
    """Whether x's gradient may be `IndexedSlices`, which forward mode cannot work with.

    Forward mode differentiates a backward pass, either a rule's or a whole function's, by its
    upstream gradient. Neither that pass's result nor the derivative of it may be sparse.
    """
    return tf.executing_eagerly() or not (is_in_backward_function(x) or is_tracing_forward_mode())


def _converted(g: tf.IndexedSlices, dtype: Any = None, **_: Any) -> Any:
    return tf.convert_to_tensor(densify(g), dtype) if g in _half_slices else NotImplemented


# Ahead of TensorFlow's own conversion.
tf.register_tensor_conversion_function(tf.IndexedSlices, _converted, priority=99)
