"""Running sums, products and log-sum-exps."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.absorbing import over, times
from tfgrads._core.declare import rule
from tfgrads._core.precision import largest, narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._numerics.chains import Chain, along_axis, recurrence, rolled
from tfgrads._numerics.running_products import jacobian_times

Gradients = tuple[tf.Tensor, None]


@rule("Cumsum")
def running_sum(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Accumulates in float32 for half precision."""
    exclusive, reverse = op.get_attr("exclusive"), op.get_attr("reverse")
    sums = tf.cumsum(widen(densify(g)), op.inputs[1], exclusive, not reverse)
    return narrow(sums, g.dtype), None


@rule("Cumprod")
def running_product(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right at zeros at every order, for complex values, and where a product underflows."""

    def inclusive(x: tf.Tensor, g: tf.Tensor, chain: Chain) -> tf.Tensor:
        return jacobian_times(tf.math.conj(x), g, chain.step, transposed=True)

    return _scan_gradient(op, g, inclusive, neutral=1), None


@rule("CumulativeLogsumexp")
def running_logsumexp(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right with −∞ entries, at large offsets, and through a zero gradient at every order."""

    def inclusive(x: tf.Tensor, g: tf.Tensor, chain: Chain) -> tf.Tensor:
        # The output is too coarse to normalise by, but it is a level that keeps the sums near 1.
        out = tf.stop_gradient(along_axis(widen(op.outputs[0]), op.inputs[1]))
        level = tf.maximum(tf.math.ceil(out), -largest(x.dtype))
        weights = tf.exp(x - level)
        decay = chain.restarted(tf.exp(rolled(level, chain.step) - level))
        sums = recurrence(decay, weights, chain.step)
        sums += tf.cast(tf.equal(sums, 0), x.dtype)  # Only entries of −∞ so far, with slopes of 0.
        return times(weights, recurrence(rolled(decay, -chain.step), over(g, sums), -chain.step))

    return _scan_gradient(op, g, inclusive, neutral=-math.inf), None


def _scan_gradient(
    op: tf.Operation,
    g: tf.Tensor,
    inclusive: Callable[[tf.Tensor, tf.Tensor, Chain], tf.Tensor],
    neutral: float,
) -> tf.Tensor:
    """Extend the gradient of an inclusive scan along a chain to all of the op's options."""
    operand, axis = op.inputs
    x, wide = (along_axis(widen(densify(t)), axis) for t in (operand, g))
    chain = Chain.of_length(tf.shape(x)[1], -1 if op.get_attr("reverse") else 1)
    if op.get_attr("exclusive"):
        gradient = chain.reversed().previous(inclusive(chain.previous(x, neutral), wide, chain))
    else:
        gradient = inclusive(x, wide, chain)
    return narrow(tf.reshape(gradient, tf.shape(operand)), g.dtype)
