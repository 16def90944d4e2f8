"""Activation functions, and the fused kernels that their gradients are made of."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgrads._core.absorbing import filled_like, keep_where, times, times_saturating, unless_nan
from tfgrads._core.declare import Partial, elementwise, is_wanted, rule

_ops = tf.raw_ops

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = -1.7580993408473768


@elementwise("Relu", widened=False)
def relu(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return _gated(_ops.ReluGrad, out)


@elementwise("Relu6", widened=False)
def relu6(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return _gated(_ops.Relu6Grad, out)


@rule("ReluGrad", "Relu6Grad")
def rectified_gradient(op: tf.Operation, g: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeros absorb."""
    features = op.inputs[1]
    formula = relu if op.type == "ReluGrad" else relu6
    return formula(features)(tf.convert_to_tensor(g)), tf.zeros_like(features)


@elementwise("LeakyRelu", widened=False)
def leaky_relu(x: tf.Tensor, *, alpha: float) -> Partial:
    """Zeros absorb when alpha is 0."""
    if np.float32(alpha) == 0:
        return relu(x)
    return lambda g: _ops.LeakyReluGrad(gradients=g, features=x, alpha=alpha)


@elementwise("Elu")
def elu(x: tf.Tensor | None, out: tf.Tensor | None) -> Partial:
    """Zeros absorb."""
    return lambda g: times(_exponential_unit_slope(x, out, floor=-1.0, scale=1.0), g)


@elementwise("Selu")
def selu(x: tf.Tensor | None, out: tf.Tensor | None) -> Partial:
    """Zeros absorb."""
    return lambda g: times(_exponential_unit_slope(x, out, _SELU_FLOOR, _SELU_SCALE), g)


@elementwise("Sigmoid")
def sigmoid(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(out * (1 - out), g)


@elementwise("Softplus")
def softplus(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: unless_nan(
        lambda: _ops.SoftplusGrad(gradients=g, features=x),
        lambda: times_saturating(_logistic(x), g),
    )


@rule("SoftplusGrad")
def softplus_gradient(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
    """No overflow in the tails at higher orders; zeros absorb."""
    upstream, x = op.inputs
    g = tf.convert_to_tensor(g)
    return [
        softplus(x)(g) if is_wanted(op, 0) else None,
        times(times(_logistic(x) * _logistic(-x), upstream), g) if is_wanted(op, 1) else None,
    ]


def _gated(kernel: Callable[..., tf.Tensor], features: tf.Tensor) -> Partial:
    """These kernels multiply by a slope of 0 or 1, and so turn a gated infinity into NaN."""
    fused = lambda g: kernel(gradients=g, features=features)
    slope = lambda: fused(filled_like(features, 1))
    return lambda g: unless_nan(lambda: fused(g), lambda: _ops.MulNoNan(x=g, y=slope()))


def _logistic(x: tf.Tensor) -> tf.Tensor:
    """`tf.sigmoid`, through an op whose tape keeps x: its derivatives then survive saturation."""
    return _ops.SoftplusGrad(gradients=filled_like(x, 1), features=x)


def _exponential_unit_slope(
    x: tf.Tensor | None, out: tf.Tensor | None, floor: float, scale: float
) -> tf.Tensor:
    """Tapes keep the input of Elu and Selu in recent versions, and the output in older ones."""
    if x is not None:
        negative = x < 0
        curved = tf.exp(keep_where(negative, x)) * -floor
    else:
        assert out is not None
        negative, curved = out < 0, out - floor
    return tf.where(negative, curved, tf.constant(scale, curved.dtype))
