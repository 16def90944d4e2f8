"""Connectionist temporal classification. Stock computes the gradient beside the loss."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import attach
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import attribute, function_rule, rule
from tfgrads._core.rules.withheld import refuse_withheld
from tfgrads._core.tensors.sparse import densify
from tfgrads._numerics.reductions.alignments import Spelling, gradient_along


@rule("CTCLoss")
def ctc_loss(op: tf.Operation, g: tf.Tensor, g_slopes: Any) -> list[tf.Tensor | None]:
    """Has higher derivatives and forward mode; unused sequences absorb."""
    slopes = op.outputs[1]
    gradient = times(slopes, tf.expand_dims(densify(g), -1))
    if not _internals.is_unused(g_slopes):
        if not op.inputs:
            refuse_withheld(op.type, "its second derivative")
        logits, entries, labels, lengths = op.inputs
        collapses = attribute(op, "preprocess_collapse_repeated")
        merges = attribute(op, "ctc_merge_repeated")
        states = _states(entries, labels, tf.shape(logits), collapses)
        gradient += gradient_along(logits, [densify(g_slopes)], Spelling(*states, lengths, merges))
    return [gradient, None, None, None]


_internals.keep_operands("CTCLoss")


@function_rule("tf.nn.ctc_loss")
def dense_ctc_loss(
    stock: Callable[..., Any],
    logits: tf.Tensor,
    labels: tf.Tensor,
    counts: tf.Tensor,
    lengths: tf.Tensor,
    *rest: Any,
) -> Any:
    """With dense labels, has higher derivatives and forward mode in a graph too."""
    if tf.executing_eagerly():
        return stock(logits, labels, counts, lengths, *rest)
    with _internals.stop_recording():
        loss, slopes = stock(logits, labels, counts, lengths, *rest)

    labels = tf.cast(labels, tf.int32)
    pairs = tf.reshape(tf.stack([0 * labels, labels], -1), tf.shape(labels, tf.int32) * [1, 2])
    sizes = 2 * tf.cast(counts, tf.int32) + 1, tf.cast(lengths, tf.int32)
    spelling = Spelling(tf.pad(pairs, [[0, 0], [0, 1]]), *sizes, merges_repeats=True)
    either_way = lambda known, given: [gradient_along(known[0], [densify(given[0])], spelling)]
    [slopes] = attach(lambda _: [slopes], [logits], either_way, either_way)
    pullback = lambda _, g: [slopes * densify(g[0])[:, None]]
    pushforward = lambda _, t: [tf.reduce_sum(slopes * t[0], [0, 2])]
    return attach(lambda _: [loss], [logits], pullback, pushforward)[0], slopes


def _states(
    entries: tf.Tensor, labels: tf.Tensor, shape: tf.Tensor, collapses: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each sequence's labels with a blank around each, padded by blanks, and their count."""
    batch, blank, owners = shape[1], shape[2] - 1, tf.cast(entries[:, 0], tf.int32)
    counts_in = labels < blank  # From the blank on, a label ends its sequence.
    if collapses:
        before = lambda x: tf.concat([[-1], x], 0)[:-1]
        counts_in &= tf.not_equal(labels, before(labels)) | tf.not_equal(owners, before(owners))
    owners, labels = owners[counts_in], labels[counts_in]
    counts = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, batch)
    places = tf.range(tf.size(owners)) - tf.gather(tf.cumsum(counts, exclusive=True), owners)
    blanks = tf.fill([batch, 2 * tf.reduce_max(counts) + 1], blank)
    where = tf.stack([owners, 2 * places + 1], 1)
    return tf.tensor_scatter_nd_update(blanks, where, labels), 2 * counts + 1
