"""Connectionist temporal classification (Graves et al., 2006).

The kernel returns the gradient beside the loss. Higher orders differentiate the forward recursion
of section 4.1, in logarithms and in float64.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import attach
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import attribute, function_rule, rule
from tfgrads._core.rules.restated import pull_back
from tfgrads._core.rules.withheld import refuse_withheld
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import densify

# The logarithm of 0, kept finite so that no derivative is NaN.
_NEVER = -1e100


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
        states, last = _states(entries, labels, tf.shape(logits), collapses)
        gradient += _curved(logits, densify(g_slopes), states, last, lengths, merges)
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

    @tf.function(autograph=False)  # A tape inside records nothing while an accumulator works.
    def curved(x: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Here the blank is the first class, and there the last."""
        _, batch, classes = tf.unstack(tf.shape(x), 3)
        names = (tf.cast(labels, tf.int32) - 1) % classes
        pairs = tf.reshape(tf.stack([tf.zeros_like(names) + classes - 1, names], -1), [batch, -1])
        states = tf.pad(pairs, [[0, 0], [0, 1]], constant_values=classes - 1)
        ends = 2 * tf.cast(counts, tf.int32), tf.cast(lengths, tf.int32)
        turned = (tf.roll(y, -1, 2) for y in (x, direction))
        return tf.roll(_curved(*turned, states, *ends, True), 1, 2)

    either_way = lambda known, given: [curved(known[0], densify(given[0]))]
    [slopes] = attach(lambda _: [slopes], [logits], either_way, either_way)
    pullback = lambda _, g: [slopes * densify(g[0])[:, None]]
    pushforward = lambda _, t: [tf.reduce_sum(slopes * t[0], [0, 2])]
    return attach(lambda _: [loss], [logits], pullback, pushforward)[0], slopes


def _curved(logits: tf.Tensor, direction: tf.Tensor, *paths: Any) -> tf.Tensor:
    """The Hessian of `_total_loss`, times a direction."""
    first = lambda x: pull_back(lambda x: _total_loss(x, *paths), [x], None)[0]
    second = pull_back(first, [in_double(logits)], in_double(direction))[0]
    return shaped_like(tf.cast(second, logits.dtype), logits)


def _states(
    entries: tf.Tensor, labels: tf.Tensor, shape: tf.Tensor, collapses: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each sequence's labels with a blank around each, padded by blanks, and its last state."""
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
    return tf.tensor_scatter_nd_update(blanks, where, labels), 2 * counts


def _total_loss(
    logits: tf.Tensor, states: tf.Tensor, last: tf.Tensor, lengths: tf.Tensor, merges: bool
) -> tf.Tensor:
    """The sum of the losses, but for sequences that no path can spell."""
    steps, blank = tf.shape(logits)[0], tf.shape(logits)[2] - 1
    log_p = tf.maximum(tf.nn.log_softmax(logits), _NEVER)
    emissions = tf.gather(tf.transpose(log_p, [1, 2, 0]), states, batch_dims=1)
    emissions = tf.transpose(emissions, [2, 0, 1])
    is_blank, index = tf.equal(states, blank), tf.range(tf.shape(states)[1])
    may_stay = is_blank | merges
    may_skip = ~is_blank & (tf.not_equal(states, _shifted(states, 2, -1)) | (not merges))

    def advance(t: tf.Tensor, alpha: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stayed = keep_where(may_stay, alpha, _NEVER)
        skipped = keep_where(may_skip, _shifted(alpha, 2, _NEVER), _NEVER)
        ways = tf.stack([stayed, _shifted(alpha, 1, _NEVER), skipped])
        arrived = _log_sum(ways, 0) + emissions[t]
        return t + 1, shaped_like(tf.where((t < lengths)[:, None], arrived, alpha), alpha)

    start = keep_where(tf.equal(index, 0), tf.zeros_like(states, logits.dtype), _NEVER)
    _, alpha = tf.while_loop(lambda t, _: t < steps, advance, (0, start), maximum_iterations=steps)
    is_final = tf.equal((last[:, None] - index) // 2, 0)
    likelihood = _log_sum(keep_where(is_final, alpha, _NEVER), 1)
    return -tf.reduce_sum(keep_where(likelihood > _NEVER / 2, likelihood))


def _shifted(x: tf.Tensor, count: int, fill: float) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [count, 0]], constant_values=fill)[:, :-count]


def _log_sum(x: tf.Tensor, axis: int) -> tf.Tensor:
    top = tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True))
    return tf.math.log(tf.reduce_sum(tf.exp(x - top), axis)) + tf.squeeze(top, axis)
