"""Activation functions, and the fused kernels that their gradients are made of."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import FIRST, ONE, Kinks, describe, no_pole, within
from tfgrads._core.rules.absorbing import (
    gated,
    saturating,
    times,
    times_guard,
    times_saturating,
    times_value,
)
from tfgrads._core.rules.declare import Partial, Partials, elementwise
from tfgrads._core.rules.provenance import known
from tfgrads._core.tensors.selection import filled_like, keep_where
from tfgrads._numerics.special.quadratic import one_minus_square

_ops = tf.raw_ops

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = -1.7580993408473768


@elementwise("Relu", widened=False, bounds=within(0), kinks=Kinks.AT_ZERO)
def relu(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return _gated(_ops.ReluGrad, out, lambda: out > 0)


@elementwise("Relu6", widened=False, bounds=within(0), kinks=Kinks.UNKNOWN)
def relu6(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return _gated(_ops.Relu6Grad, out, lambda: (out > 0) & (out < 6))


@elementwise(
    "ReluGrad",
    "Relu6Grad",
    widened=False,
    fused=0,
    linear=FIRST,
    bounds=no_pole,
    kinks=Kinks.UNKNOWN,
)
def rectified_gradient(_: tf.Tensor, features: tf.Tensor, *, op_type: str) -> Partials:
    """Selections absorb."""
    return (relu if op_type == "ReluGrad" else relu6)(features), lambda g: tf.zeros_like(features)


@elementwise("LeakyRelu", widened=False, bounds=no_pole, kinks=Kinks.AT_ZERO)
def leaky_relu(x: tf.Tensor, *, alpha: float) -> Partial:
    """Selections absorb when alpha is 0."""
    if np.float32(alpha) == 0:
        return relu(x)
    return lambda g: _ops.LeakyReluGrad(gradients=g, features=x, alpha=alpha)


@elementwise("Elu", bounds=no_pole, saturates=True, kinks=Kinks.AT_ZERO)
def elu(x: tf.Tensor | None, out: tf.Tensor) -> Partial:
    """Selections absorb."""
    # At a tie `minimum` passes the gradient to its first input, which must be the constant.
    zero = tf.constant(0, (out if x is None else x).dtype)
    # Tapes keep the input of Elu and Selu in recent releases, and the output in older ones.
    slope = tf.minimum(zero, out) + 1 if x is None else tf.exp(tf.minimum(zero, x))
    return lambda g: times_saturating(slope, g)


@elementwise("Selu", bounds=no_pole, saturates=True, kinks=Kinks.AT_ZERO)
def selu(x: tf.Tensor | None, out: tf.Tensor) -> Partial:
    """Selections absorb."""
    negative = (out if x is None else x) < 0
    curved = out - _SELU_FLOOR if x is None else tf.exp(-tf.nn.relu(-x)) * -_SELU_FLOOR
    return lambda g: times_saturating(keep_where(negative, curved, _SELU_SCALE), g)


@elementwise("Sigmoid", bounds=within(0, 1), saturates=True)
def sigmoid(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    if out.dtype.is_complex:
        return lambda g: times(out * (1 - out), g)
    return _saturating(lambda g: _ops.SigmoidGrad(y=out, dy=g), out)


@elementwise("SigmoidGrad", fused=1, bounds=no_pole)
def sigmoid_gradient(y: tf.Tensor, upstream: tf.Tensor) -> Partials:
    """Selections absorb."""
    return (lambda g: times_value(1 - 2 * y, times_guard(upstream, g))), sigmoid(y)


@elementwise("Tanh", bounds=within(-1, 1), saturates=True)
def tanh(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    if out.dtype.is_complex:
        return lambda g: times(one_minus_square(out), g)
    return _saturating(lambda g: _ops.TanhGrad(y=out, dy=g), out)


@elementwise("TanhGrad", fused=1, bounds=no_pole)
def tanh_gradient(y: tf.Tensor, upstream: tf.Tensor) -> Partials:
    """Selections absorb."""
    return (lambda g: times_value(y * -2, times_guard(upstream, g))), tanh(y)


@elementwise("Softplus", bounds=within(0), saturates=True)
def softplus(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return _saturating(lambda g: _ops.SoftplusGrad(gradients=g, features=x), x)


@elementwise("SoftplusGrad", fused=0, bounds=no_pole)
def softplus_gradient(upstream: tf.Tensor, x: tf.Tensor) -> Partials:
    """No overflow in the tails at higher orders; selections absorb."""
    # Past the second order `upstream` is nearly always all ones, and can then stand in for new
    # ones.
    is_general = tf.executing_eagerly() or known(upstream) != ONE

    def in_x(g: tf.Tensor) -> tf.Tensor:
        ones = filled_like(x, 1) if is_general else tf.stop_gradient(upstream)
        rising = _ops.SoftplusGrad(gradients=ones if is_general else upstream, features=x)
        slope = _ops.Mul(x=rising, y=_ops.SoftplusGrad(gradients=ones, features=-x))
        return times_saturating(slope, times_guard(upstream, g) if is_general else g)

    return softplus(x), in_x


describe("LeakyReluGrad", elementwise=True, fused=0, linear=FIRST, bounds=no_pole)
describe("EluGrad", "SeluGrad", elementwise=True, fused=0, bounds=no_pole)


def _gated(
    kernel: Callable[..., tf.Tensor], x: tf.Tensor, is_open: Callable[[], tf.Tensor]
) -> Partial:
    return lambda g: gated(lambda g: kernel(gradients=g, features=x), x, g, is_open)


def _saturating(kernel: Partial, like: tf.Tensor) -> Partial:
    """Stock's fused kernel, which also gives the slope by itself where that needs a mask."""
    return lambda g: saturating(kernel, like, g, lambda: kernel(filled_like(like, 1)))
