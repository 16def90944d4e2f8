"""Simulated quantization, whose gradient passes straight through inside the range.

Stock marks the backward kernels as not differentiable, and a tape keeps none of their inputs, so
forward mode and higher orders are silently 0. Each forward rule ties its kernel to the adjoint.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._core.primitives.attach import attach, localize
from tfgrads._core.rules.declare import attribute, rule
from tfgrads._core.tensors.dimensions import along_axis
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import densify

Kernel = Callable[[tf.Tensor], Sequence[tf.Tensor]]


@rule("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(op: tf.Operation, g: tf.Tensor) -> Sequence[tf.Tensor]:
    """The straight-through gradient holds in forward mode and at higher orders."""
    x, *ends = map(localize, op.inputs)
    same = {name: attribute(op, name) for name in ("num_bits", "narrow_range")}
    same["min"], same["max"] = ends or (attribute(op, "min"), attribute(op, "max"))
    backward = getattr(tf.raw_ops, f"{op.type}Gradient")
    kernel = lambda g: tf.nest.flatten(backward(gradients=g, inputs=x, **same))

    def adjoint(v: tf.Tensor, *v_ends: tf.Tensor) -> tf.Tensor:
        # The range always holds 0, so a clipped element's sign tells which end it follows.
        clipped = tf.where(x < 0, *v_ends) if v_ends else tf.zeros_like(v)
        return tf.where(kernel(tf.ones_like(x))[0] > 0, v, clipped)

    return _tied(kernel, adjoint, densify(g))


@rule("QuantizeAndDequantizeV4")
def quantize_and_dequantize(op: tf.Operation, g: tf.Tensor) -> Sequence[tf.Tensor]:
    """The straight-through gradient holds in forward mode, at higher orders and with no range."""
    x, low, high = map(localize, op.inputs)
    if not attribute(op, "range_given"):  # The range is then the input's own, and clips nothing.
        return densify(g), tf.zeros_like(low), tf.zeros_like(high)
    if is_compiling():  # XLA lacks the backward kernel.
        axis = attribute(op, "axis")
        channels = x if axis == -1 else along_axis(x, axis)
        inside = (channels >= tf.reshape(low, [-1, 1])) & (channels <= tf.reshape(high, [-1, 1]))
        passed = keep_where(tf.reshape(inside, tf.shape(x)), densify(g))
        return passed, tf.zeros_like(low), tf.zeros_like(high)
    kernel = lambda g: tf.raw_ops.QuantizeAndDequantizeV4Grad(
        gradients=g, input=x, input_min=low, input_max=high, axis=attribute(op, "axis")
    )
    adjoint = lambda v, *_: keep_where(kernel(tf.ones_like(x))[0] > 0, v)
    return _tied(kernel, adjoint, densify(g))


def _tied(kernel: Kernel, adjoint: Callable[..., tf.Tensor], g: tf.Tensor) -> Sequence[tf.Tensor]:
    pullback = lambda _, upstream: [adjoint(*map(densify, upstream))]
    return attach(lambda g: list(kernel(g)), [g], pullback)
