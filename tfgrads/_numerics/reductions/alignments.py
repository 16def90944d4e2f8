"""Higher derivatives of the loss of connectionist temporal classification (Graves et al., 2006).

Its gradient is softmax(z) less each class's share of the alignments, which the forward and backward
recursions of section 4.1 give. They carry mixed derivatives along, in float64, so that no loop is
ever differentiated. Order k costs 3ᵏ times as much as the recursions.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import densify

# The logarithm of 0, kept finite so that differences are not NaN.
_NEVER = -1e100

# Mixed derivatives, over the value: bit i of an index stands for direction i.
Jet = list[tf.Tensor]


class Spelling(NamedTuple):
    """Each sequence's labels with a blank around each, their count, and that of its frames."""

    states: tf.Tensor
    counts: tf.Tensor
    lengths: tf.Tensor
    merges_repeats: bool


def gradient_along(logits: tf.Tensor, directions: Tensors, spelling: Spelling) -> tf.Tensor:
    """The derivative of the summed losses' gradient along each direction, in any order."""
    spelling = Spelling(*map(localize, spelling))
    again = lambda z, directions: gradient_along(z, directions, spelling)
    replaced = lambda along, i, new: [*along[:i], densify(new), *along[i + 1 :]]

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        z, *along = known
        return [again(z, replaced(along, i, upstream[0])) for i in (len(along), *range(len(along)))]

    def pushforward(known: Tensors, tangents: Tensors) -> Tensors:
        z, *along = known
        pairs = zip((len(along), *range(len(along))), tangents, strict=True)
        return [tf.add_n([again(z, replaced(along, i, t)) for i, t in pairs])]

    def compute(z: tf.Tensor, *along: tf.Tensor) -> Tensors:
        found = _gradient_along(in_double(z), list(map(in_double, along)), spelling)
        return [shaped_like(tf.cast(found, z.dtype), z)]

    return attach(compute, [logits, *directions], pullback, pushforward)[0]


def _gradient_along(z: tf.Tensor, directions: Tensors, spelling: Spelling) -> tf.Tensor:
    """Tensors are [frames, sequences, classes or states]. What no path can spell gets 0."""
    states, counts, lengths, merges = spelling
    log_p, growth = tf.maximum(tf.nn.log_softmax(z), _NEVER), [tf.ones_like(z)]
    for e in directions:
        growth += [x * e for x in growth]
    of_states = lambda x: tf.transpose(
        tf.gather(tf.transpose(x, [1, 2, 0]), states, batch_dims=1), [2, 0, 1]
    )
    mirrored = lambda x: tf.reverse_sequence(tf.reverse_sequence(x, lengths, 0, 1), counts, 2, 1)
    emissions = list(map(of_states, [log_p, *growth]))
    before = _arrivals(emissions, states, merges)
    turned = list(map(mirrored, emissions)), tf.reverse_sequence(states, counts, 1)
    after = list(map(mirrored, _arrivals(*turned, merges)))
    is_state = tf.range(tf.shape(states)[1]) < counts[:, None]
    logs = keep_where(is_state, before[0] + emissions[0] + after[0], _NEVER)
    visits = _last_share(logs, _product(_product(before[1:], emissions[1:]), after[1:]))
    classes = tf.one_hot(states, tf.shape(z)[2], dtype=z.dtype)
    is_live = (tf.range(tf.shape(z)[0])[:, None] < lengths) & (tf.reduce_max(logs, 2) > _NEVER / 2)
    found = _last_share(log_p, growth) - tf.einsum("tbs,bsc->tbc", visits, classes)
    return keep_where(is_live[..., None], found)


def _arrivals(emissions: Tensors, states: tf.Tensor, merges: bool) -> Tensors:
    """The chance to reach each state, before it emits: like the emissions a logarithm and a jet."""
    index = tf.range(tf.shape(states)[1])
    is_blank = tf.equal(index % 2, 0)
    may_stay = is_blank | merges
    may_skip = ~is_blank & (tf.not_equal(states, _shifted(states, 2, -1)) | (not merges))

    def ways(x: tf.Tensor, fill: float) -> tf.Tensor:
        skipped = keep_where(may_skip, _shifted(x, 2, fill), fill)
        return tf.stack([keep_where(may_stay, x, fill), _shifted(x, 1, fill), skipped], -1)

    def advance(known: Any, emitted: Tensors) -> Any:
        log, *jet = known[1]
        logs = ways(log, _NEVER)
        weights = tf.nn.softmax(logs)
        log = tf.reduce_logsumexp(logs, -1)
        jet = [tf.reduce_sum(weights * ways(x, 0), -1) for x in jet]
        found = [log, *jet], [log + emitted[0], *_product(jet, emitted[1:])]
        return tf.nest.map_structure(shaped_like, found, known)

    zeros = tf.zeros_like(states, emissions[0].dtype)
    start = [
        keep_where(tf.equal(index, 0), zeros, _NEVER),
        zeros + 1,
        *[zeros] * len(emissions[2:]),
    ]
    return tf.scan(advance, list(emissions), (start, start))[0]


def _shifted(x: tf.Tensor, count: int, fill: float) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [count, 0]], constant_values=tf.constant(fill, x.dtype))[:, :-count]


def _product(x: Any, y: Any) -> Jet:
    return [tf.add_n([x[t] * y[s - t] for t in range(s + 1) if t & s == t]) for s in range(len(x))]


def _last_share(logs: tf.Tensor, jet: Jet) -> tf.Tensor:
    """The highest derivative of each term's share of their sum along the last axis."""
    weights = tf.nn.softmax(logs)
    terms = [weights * x for x in jet]
    totals, shares = [tf.reduce_sum(x, -1, keepdims=True) for x in terms], [weights]
    for s in range(1, len(jet)):
        shares.append(terms[s] - sum(shares[t] * totals[s - t] for t in range(s) if t & s == t))
    return shares[-1]
