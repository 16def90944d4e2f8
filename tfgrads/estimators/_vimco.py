"""The multi-sample bound, with the gradient of Mnih and Rezende (2016)."""

from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads.estimators._scores import check_axis, score_beside, variation

_TOO_FEW = "vimco needs at least two samples along axis"


@without_autograph
def vimco(log_weights: Any, log_q: Any, *, axis: int = 0) -> tf.Tensor:
    """log mean exp(log_weights) along `axis`, with the VIMCO gradient.

    Args:
        log_weights: log p(x, z) − log q(z), for independent draws z that carry no gradient.
        log_q: log q(z) for the same draws.
        axis: the axis of the draws, of which there must be at least two.
    """
    given, log_q = float_tensors(log_weights=log_weights, log_q=log_q)
    check_axis(axis, given, "log_weights")
    if given.shape.rank is not None and given.shape[axis] in (0, 1):
        raise ValueError(f"{_TOO_FEW} {axis}, but log_weights has shape {given.shape}")
    log_weights, count = widen(given), tf.shape(given)[axis]
    with tf.control_dependencies([tf.debugging.assert_greater(count, 1, f"{_TOO_FEW} {axis}")]):
        count = tf.cast(count, log_weights.dtype)
    bound = tf.reduce_logsumexp(log_weights, axis, keepdims=True) - tf.math.log(count)
    signals = _learning_signals(tf.stop_gradient(log_weights), count, axis) + variation(bound)
    score = score_beside(widen(log_q), log_weights, axis, ("log_q", "log_weights"))
    # These sum to q / q₀ − 1 for all the draws together, so higher orders are unbiased too.
    shares = tf.math.expm1(score) * tf.exp(tf.cumsum(score, axis, exclusive=True))
    zero = tf.reduce_sum(tf.math.multiply_no_nan(signals, shares), axis)
    return narrow(tf.squeeze(bound, axis) + zero, given.dtype)


def _learning_signals(log_weights: tf.Tensor, count: tf.Tensor, axis: int) -> tf.Tensor:
    """How far the bound falls when each weight gives way to the others' geometric mean.

    Taking one term from a total is accurate, except for the one term that dominates it.
    """

    def total(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x, axis, keepdims=True)

    def is_alone_at(extreme: Any) -> tf.Tensor:
        ties = tf.equal(logs, extreme)
        return ties & tf.equal(total(tf.cast(ties, tf.int32)), 1)

    logs = log_weights - tf.reduce_max(log_weights, axis, keepdims=True)
    is_least, is_most = is_alone_at(tf.reduce_min(logs, axis, keepdims=True)), is_alone_at(0)
    without_each = total(logs) - keep_where(tf.math.is_finite(logs), logs)
    stand_ins = tf.where(is_least, total(replace_where(is_least, logs)), without_each) / (count - 1)
    weights = tf.exp(logs)
    gains = weights - tf.exp(stand_ins)
    without_most = tf.reduce_logsumexp(tf.where(is_most, stand_ins, logs), axis, keepdims=True)
    return tf.where(
        is_most,
        tf.math.log(total(weights)) - without_most,
        tf.math.log1p(gains / (total(weights) - gains)),
    )
