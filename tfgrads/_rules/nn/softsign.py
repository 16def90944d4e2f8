"""Softsign, x / (1 + |x|)."""

import tensorflow as tf

from tfgrads._core.ops import Kinks, no_pole, within
from tfgrads._core.rules.absorbing import times, times_saturating
from tfgrads._core.rules.declare import Partial, Partials, elementwise


@elementwise("Softsign", bounds=within(-1, 1), saturates=True, kinks=Kinks.AT_ZERO)
def softsign(x: tf.Tensor) -> Partial:
    """No overflow for huge x; selections absorb."""
    root = _root_of_slope(x)
    return lambda g: times_saturating(root, times_saturating(root, g))


@elementwise("SoftsignGrad", fused=0, bounds=no_pole, kinks=Kinks.AT_ZERO)
def softsign_backward(upstream: tf.Tensor, x: tf.Tensor) -> Partials:
    """No overflow for huge x; selections absorb."""
    in_upstream = softsign(x)
    in_x = lambda g: times(-2 * tf.sign(x) * _root_of_slope(x) * in_upstream(upstream), g)
    return in_upstream, in_x


def _root_of_slope(x: tf.Tensor) -> tf.Tensor:
    one = tf.constant(1, x.dtype)
    return tf.raw_ops.Reciprocal(x=tf.raw_ops.AddV2(x=tf.raw_ops.Abs(x=x), y=one))
