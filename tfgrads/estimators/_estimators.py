"""The estimators, which give a mean over draws the derivatives of its expectation."""

import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors, without_autograph
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.structures import is_differentiable, with_lists_joined
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where

_TOO_FEW = "vimco needs at least two samples along axis"


@calls_user_code
def expectation(
    f: Callable[[Any], Any],
    samples: Any,
    log_prob: Callable[[Any], Any] | None = None,
    *,
    axis: int = 0,
) -> Any:
    """The mean of `f(samples)` along `axis`, with unbiased derivatives of every order.

    Args:
        f: returns a tensor, or a structure of them, with an entry for each sample along `axis`.
        samples: independent draws, as a tensor or a structure of them.
        log_prob: without it, gradients flow through the samples. With it they do not: they come
            from the score function, with the mean of the other samples as each one's baseline.
        axis: the axis of the samples in what `f` and `log_prob` return.
    """
    f = with_autograph(f)
    samples = tf.nest.map_structure(tf.convert_to_tensor, with_lists_joined(samples))
    scores = None
    if log_prob is not None:
        samples = tf.nest.map_structure(tf.stop_gradient, samples)
        log_prob = with_autograph(log_prob, "log_prob")
        [scores] = float_tensors(**{"log_prob(samples)": log_prob(samples)})

    def mean(values: Any) -> tf.Tensor:
        values = tf.convert_to_tensor(values)
        if not is_differentiable(values):  # The mean of counts or indicators is no integer.
            values = tf.cast(values, tf.float32 if scores is None else scores.dtype)
        _check_axis(axis, values, "f(samples)")
        terms = widen(values)
        if scores is not None:
            terms += _score_terms(terms, widen(scores), axis)
        return narrow(tf.reduce_mean(terms, axis), values.dtype)

    return tf.nest.map_structure(mean, f(samples))


@without_autograph
def vimco(log_weights: Any, log_q: Any, *, axis: int = 0) -> tf.Tensor:
    """log mean exp(log_weights) along `axis`, with the gradient of Mnih and Rezende (2016).

    Args:
        log_weights: log p(x, z) − log q(z), for independent draws z that carry no gradient.
        log_q: log q(z) for the same draws.
        axis: the axis of the draws, of which there must be at least two.
    """
    given, log_q = float_tensors(log_weights=log_weights, log_q=log_q)
    _check_axis(axis, given, "log_weights")
    if given.shape.rank is not None and given.shape[axis] in (0, 1):
        raise ValueError(f"{_TOO_FEW} {axis}, but log_weights has shape {given.shape}")
    log_weights, count = widen(given), tf.shape(given)[axis]
    with tf.control_dependencies([tf.debugging.assert_greater(count, 1, f"{_TOO_FEW} {axis}")]):
        count = tf.cast(count, log_weights.dtype)
    bound = tf.reduce_logsumexp(log_weights, axis, keepdims=True) - tf.math.log(count)
    signals = _learning_signals(tf.stop_gradient(log_weights), count, axis) + _variation(bound)
    score = _score_beside(widen(log_q), log_weights, axis, ("log_q", "log_weights"))
    # These sum to q / q₀ − 1 for all the draws together, so higher orders are unbiased too.
    shares = tf.math.expm1(score) * tf.exp(tf.cumsum(score, axis, exclusive=True))
    zero = tf.reduce_sum(tf.math.multiply_no_nan(signals, shares), axis)
    return narrow(tf.squeeze(bound, axis) + zero, given.dtype)


def _score_terms(values: tf.Tensor, log_prob: tf.Tensor, axis: int) -> tf.Tensor:
    """(p / p₀ − 1) (f − baseline), which is zero where p has its present value p₀."""
    if values.dtype.is_complex:
        parts = tf.math.real(values), tf.math.imag(values)
        return tf.complex(*(_score_terms(part, log_prob, axis) for part in parts))
    score = _score_beside(log_prob, values, axis, ("log_prob(samples)", "f(samples)"))
    others = tf.cast(tf.shape(values)[axis] - 1, values.dtype)
    mean = tf.reduce_mean(values, axis, keepdims=True)
    mean_of_others = mean - (values - mean) / tf.maximum(others, 1)
    baseline = tf.stop_gradient(keep_where(others > 0, mean_of_others))
    return tf.math.multiply_no_nan(values - baseline, tf.math.expm1(score))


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
    without_each = total(logs) - finite_part(logs)
    stand_ins = tf.where(is_least, total(replace_where(is_least, logs)), without_each) / (count - 1)
    weights = tf.exp(logs)
    gains = weights - tf.exp(stand_ins)
    without_most = tf.reduce_logsumexp(tf.where(is_most, stand_ins, logs), axis, keepdims=True)
    return tf.where(
        is_most,
        tf.math.log(total(weights)) - without_most,
        tf.math.log1p(gains / (total(weights) - gains)),
    )


def _variation(x: tf.Tensor) -> tf.Tensor:
    """Zero, with all the derivatives of x."""
    return x - tf.stop_gradient(x)


def _check_axis(axis: int, x: tf.Tensor, name: str) -> None:
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, got {axis!r:.60}")
    if x.shape.rank is not None and not -x.shape.rank <= axis < x.shape.rank:
        raise ValueError(f"axis is {axis}, but {name} has shape {x.shape}")


def _score_beside(
    log_prob: tf.Tensor, values: tf.Tensor, axis: int, names: tuple[str, str]
) -> tf.Tensor:
    """The `_variation` of the log probability of the draws behind each of the values.

    Axes are matched from the end that `axis` counts from. Any that the values lack are summed.
    """
    _check_axis(axis, log_prob, names[0])
    score, from_left = _variation(log_prob), axis >= 0
    if None not in (score.shape.rank, values.shape.rank):
        shared = min(score.shape.rank, values.shape.rank)
        for i in range(shared) if from_left else range(-shared, 0):
            sizes = score.shape[i], values.shape[i]
            if i != axis and sizes[1] == 1:
                score = tf.reduce_sum(score, i, keepdims=True)
            elif None not in sizes and sizes[0] != sizes[1] and (i == axis or sizes[0] != 1):
                raise ValueError(
                    f"{names[0]} has shape {log_prob.shape}, which does not match the shape "
                    f"{values.shape} of {names[1]}"
                )
    surplus = tf.rank(score) - tf.rank(values)
    summed = tf.range(tf.maximum(surplus, 0)) + (tf.rank(values) if from_left else 0)
    score = tf.reduce_sum(score, summed)
    shape = [tf.shape(score), tf.ones([tf.maximum(-surplus, 0)], tf.int32)]
    score = tf.reshape(score, tf.concat(shape if from_left else shape[::-1], 0))
    return shaped_like(tf.broadcast_to(tf.cast(score, values.dtype), tf.shape(values)), values)
