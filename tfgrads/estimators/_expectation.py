"""The Monte Carlo mean, with a pathwise or a score-function gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.structures import is_differentiable, with_lists_joined
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where
from tfgrads.estimators._scores import check_axis, score_beside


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
        [scores] = float_tensors(
            **{"log_prob(samples)": with_autograph(log_prob, "log_prob")(samples)}
        )

    def mean(values: Any) -> tf.Tensor:
        values = tf.convert_to_tensor(values)
        if not is_differentiable(values):  # The mean of counts or indicators is no integer.
            values = tf.cast(values, tf.float32 if scores is None else scores.dtype)
        check_axis(axis, values, "f(samples)")
        terms = widen(values)
        if scores is not None:
            terms += _score_terms(terms, widen(scores), axis)
        return narrow(tf.reduce_mean(terms, axis), values.dtype)

    return tf.nest.map_structure(mean, f(samples))


def _score_terms(values: tf.Tensor, log_prob: tf.Tensor, axis: int) -> tf.Tensor:
    """(p / p₀ − 1) (f − baseline), which is zero where p has its present value p₀."""
    if values.dtype.is_complex:
        parts = tf.math.real(values), tf.math.imag(values)
        return tf.complex(*(_score_terms(part, log_prob, axis) for part in parts))
    score = score_beside(log_prob, values, axis, ("log_prob(samples)", "f(samples)"))
    others = tf.cast(tf.shape(values)[axis] - 1, values.dtype)
    mean = tf.reduce_mean(values, axis, keepdims=True)
    mean_of_others = mean - (values - mean) / tf.maximum(others, 1)
    baseline = tf.stop_gradient(keep_where(others > 0, mean_of_others))
    return tf.math.multiply_no_nan(values - baseline, tf.math.expm1(score))
