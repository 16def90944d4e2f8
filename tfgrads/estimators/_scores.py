"""What the score-function estimators share."""

import numbers

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like


def variation(x: tf.Tensor) -> tf.Tensor:
    """Zero, with all the derivatives of x."""
    return x - tf.stop_gradient(x)


def check_axis(axis: int, x: tf.Tensor, name: str) -> None:
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an integer, got {axis!r:.60}")
    if x.shape.rank is not None and not -x.shape.rank <= axis < x.shape.rank:
        raise ValueError(f"axis is {axis}, but {name} has shape {x.shape}")


def score_beside(
    log_prob: tf.Tensor, values: tf.Tensor, axis: int, names: tuple[str, str]
) -> tf.Tensor:
    """The `variation` of the log probability of the draws behind each of the values.

    Axes are matched from the end that `axis` counts from. Any that the values lack are summed.
    """
    check_axis(axis, log_prob, names[0])
    score, from_left = variation(log_prob), axis >= 0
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
