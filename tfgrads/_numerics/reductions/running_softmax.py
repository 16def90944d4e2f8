"""The gradient of a running log-sum-exp: the slopes of each output are a softmax of its inputs.

With weights w = exp(x − level) and their running sums s, the gradient is w times the backward
running sum of g / s. The level follows the running maximum, as in the online softmax of Milakov and
Gimelshein (2018). The error is a few eps of the sum of the terms' sizes, plus that of `chains`.
"""

import math

import tensorflow as tf

from tfgrads._core.rules.absorbing import over, over_unless_zero, times
from tfgrads._core.tensors.precision import in_double, largest
from tfgrads._internals import host_array
from tfgrads._numerics.reductions.chains import Scan, recurrence, rolled

_ops = tf.raw_ops
# Inputs this close together share one level, and exp(x − level) to the tenth is still a float64.
_NARROW = 60


def logsumexp_gradient(x: tf.Tensor, out: tf.Tensor, g: tf.Tensor, scan: Scan) -> tf.Tensor:
    known = host_array(x)
    greatest = float(known.max()) if known is not None and known.size else None
    if greatest is None or not greatest - float(known.min()) < _NARROW:
        arranged = scan.from_inputs(x, -math.inf), scan.from_outputs(out), scan.from_outputs(g)
        return scan.to_inputs(_with_moving_level(*arranged, scan), x)
    weights = _ops.Exp(x=_ops.Sub(x=in_double(x), y=greatest))
    # The first sum of an exclusive scan is empty, and its ratio goes unused.
    ratios = over_unless_zero(in_double(g), scan.run(_ops.Cumsum, weights))
    return tf.cast(times(weights, scan.run(_ops.Cumsum, ratios, backward=True)), x.dtype)


def _with_moving_level(x: tf.Tensor, out: tf.Tensor, g: tf.Tensor, scan: Scan) -> tf.Tensor:
    chain, step = scan.chain(x), scan.step
    # The rounded output is too coarse to divide by, but as a level it keeps the sums near 1.
    level = tf.maximum(tf.math.ceil(tf.stop_gradient(out)), -largest(x.dtype))
    weights = tf.exp(x - level)
    decay = chain.restarted(tf.exp(chain.restarted(rolled(level, step) - level)))
    sums = recurrence(decay, weights, step)
    sums += tf.cast(tf.equal(sums, 0), x.dtype)  # A sum of 0 holds only −∞, whose slopes are 0.
    return times(weights, recurrence(rolled(decay, -step), over(g, sums), -step))
