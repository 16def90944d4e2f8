"""The boolean ops that masks are made of.

A graph gets them directly, which traces in a third of the time: no tape needs to hear of them.
"""

import functools

import tensorflow as tf

from tfgrads import _internals

_AS_BOOLEAN = {"DstT": tf.compat.v1.AttrValue(type=tf.bool.as_datatype_enum)}


def is_nonzero(x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_complex:
        return tf.not_equal(x, tf.constant(0, x.dtype))
    # On a CPU, Cast and Select are several times as fast as NotEqual and SelectV2.
    if tf.executing_eagerly():
        return tf.raw_ops.Cast(x=x, DstT=tf.bool)
    return tf.compat.v1.get_default_graph().create_op("Cast", [x], attrs=_AS_BOOLEAN).outputs[0]


def _apply(op_type: str, *operands: tf.Tensor) -> tf.Tensor:
    if tf.executing_eagerly():
        return getattr(tf.raw_ops, op_type)(**dict(zip("xy", operands, strict=False)))
    return tf.compat.v1.get_default_graph().create_op(op_type, list(operands)).outputs[0]


_is_finite_real = functools.partial(_apply, "IsFinite")
logical_or = functools.partial(_apply, "LogicalOr")


def is_finite(x: tf.Tensor) -> tf.Tensor:
    """`tf.math.is_finite`, for complex tensors too."""
    if x.dtype.is_complex:
        with _internals.unchecked():  # The debuggers pass over x, but not over its parts.
            return _is_finite_real(tf.math.real(x)) & _is_finite_real(tf.math.imag(x))
    return _is_finite_real(x)
