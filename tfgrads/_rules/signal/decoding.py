"""Decoding the output of a network that was trained with connectionist temporal classification."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partial
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.selection import keep_where


@withheld_formula("CTCGreedyDecoder")
def greedy(logits: tf.Tensor, lengths: tf.Tensor) -> Partial:
    """Stock has no gradient; the path's score gets one."""
    frames, _, classes = tf.unstack(tf.shape(logits), 3)
    is_best = tf.equal(tf.argmax(logits, 2, tf.int32)[..., None], tf.range(classes))
    is_read = (tf.range(frames)[:, None] < lengths)[..., None]
    return lambda *upstream: keep_where(is_best & is_read, -upstream[3])
