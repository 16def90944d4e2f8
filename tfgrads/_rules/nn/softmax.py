"""Softmax, log-softmax and their cross entropies.

Each gradient sums to 0 along the classes. Where one probability is near 1, its own entry is a
difference of nearly equal numbers, while the others are accurate. So what the plain formula sums to
is that entry's error, and taking it off restores every digit: one step of iterative refinement.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import (
    Stack,
    Step,
    over_examples,
    over_leading_axes,
    with_rows,
    within,
    within_last,
)
from tfgrads._core.rules.absorbing import (
    bounded,
    times,
    times_saturating,
    unless_dropped,
    without_kinks,
)
from tfgrads._core.rules.declare import Partial, formula, is_wanted, rule
from tfgrads._core.rules.masks import one_sided_product
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._core.tensors.dimensions import sizes_of, stretched
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.predicates import is_nonzero
from tfgrads._core.tensors.sparse import densify

_ops = tf.raw_ops
Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _broadcast_examples(step: Step, *operands: Any) -> list[tf.Tensor] | None:
    values = with_rows(operands, [0, 1])
    if any(x.shape.rank != 3 for x in values):
        return None
    shape, like = tf.broadcast_dynamic_shape(*map(tf.shape, values)), step.outputs[1].shape
    return over_examples(0, 1)(step, *(Stack(tf.broadcast_to(x, shape), like) for x in values))


@formula(
    "Softmax",
    widened=True,
    bounds=within(0, 1),
    uses_all=True,
    stacking=over_leading_axes(),
    reads=within_last(1),
)
def softmax(out: tf.Tensor) -> Partial:
    """Accurate when saturated; masked classes and unused rows absorb."""

    def gradient(g: tf.Tensor, product: Product) -> tf.Tensor:
        """p (g − ⟨p, g⟩)."""
        centred = _ops.Sub(x=g, y=_total(product(out, g)))
        return _balanced(product(out, centred), out, product)

    return lambda g: bounded(_absorbing(gradient)(without_kinks(g, lambda: ~is_nonzero(out))))


@formula(
    "LogSoftmax",
    widened=True,
    bounds=within(high=0),
    uses_all=True,
    stacking=over_leading_axes(),
    reads=within_last(1),
)
def log_softmax(out: tf.Tensor) -> Partial:
    """Accurate when saturated; masked classes and unused rows absorb."""
    p = _ops.Exp(x=out)
    return _absorbing(lambda g, product: _balanced(_balanced(g, p, product), p, product))


@rule(
    "SoftmaxCrossEntropyWithLogits",
    mixes=True,
    uses_all=True,
    stacking=_broadcast_examples,
    reads=within_last(1),
)
def cross_entropy(op: tf.Operation, g: tf.Tensor, g_excess: tf.Tensor) -> list[tf.Tensor | None]:
    """Right for labels of any sum, in the labels at higher orders, and when saturated."""
    x, labels = op.inputs
    excess, g = widen(op.outputs[1]), _column(g)  # The second output is p − labels.
    logits = stretched(widen(x), excess)
    is_second_order = not _internals.is_unused(g_excess)

    def in_logits() -> tf.Tensor:
        """p Σlabels − labels."""
        p = _ops.Softmax(logits=logits) if labels is None else excess + widen(labels)
        share = times_saturating(excess - p * _total(excess), g)
        return share + _through_softmax(logits, g_excess) if is_second_order else share

    def in_labels() -> tf.Tensor:
        share = times(_ops.LogSoftmax(logits=logits), -g)
        return share - widen(densify(g_excess)) if is_second_order else share

    def summed(share: tf.Tensor, operand: tf.Tensor | None) -> tf.Tensor:
        return narrow(share if operand is None else unbroadcast(share, operand, [share]), x.dtype)

    return [
        summed(in_logits(), x) if is_wanted(op, 0) else None,
        summed(in_labels(), labels) if is_wanted(op, 1) else None,
    ]


@rule(
    "SparseSoftmaxCrossEntropyWithLogits",
    mixes=True,
    uses_all=True,
    stacking=over_examples(0, 1),
    reads=within_last(1),
)
def sparse_cross_entropy(
    op: tf.Operation, g: tf.Tensor, g_excess: tf.Tensor
) -> list[tf.Tensor | None]:
    """Accurate when saturated; unused rows absorb."""
    x, labels = op.inputs
    excess = widen(op.outputs[1])  # p, less 1 at the label.
    # An eager tape does not keep the labels. Then take each row's sum off in proportion to p.
    if labels is None and _may_be_certain(excess):
        excess -= _ops.Softmax(logits=widen(x)) * _total(excess)
    if labels is not None:  # Take each row's sum off its label's entry. A scatter may leave a GPU.
        at_label = tf.one_hot(labels, sizes_of(excess, 2)[1], dtype=excess.dtype)
        excess = assume(excess - at_label * _total(excess), known(excess))
    share = times_saturating(excess, _column(g))
    if not _internals.is_unused(g_excess):
        share += _through_softmax(widen(x), g_excess)
    return [narrow(share, x.dtype), None]


_internals.keep_operands("SoftmaxCrossEntropyWithLogits", eagerly=False)
_internals.keep_operands("SparseSoftmaxCrossEntropyWithLogits", eagerly=False)


def _may_be_certain(excess: tf.Tensor) -> bool:
    """Whether a label's probability may pass 15/16, below which p − 1 loses at most four bits."""
    values = _internals.host_array(excess)
    return values is None or not (values.min(-1, initial=0) <= -1 / 16).all()


def _absorbing(gradient: Callable[[tf.Tensor, Product], tf.Tensor]) -> Partial:
    plain = lambda p, g: _ops.Mul(x=g, y=p)
    return lambda g: unless_dropped(
        lambda: gradient(g, plain), lambda: gradient(g, one_sided_product)
    )


def _balanced(g: tf.Tensor, p: tf.Tensor, product: Product) -> tf.Tensor:
    """g − p Σg, which sums to 0."""
    return _ops.Sub(x=g, y=product(p, _total(g)))


def _through_softmax(logits: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    return softmax(_ops.Softmax(logits=logits))(widen(densify(g)))


def _total(x: tf.Tensor) -> tf.Tensor:
    return _ops.Sum(input=x, axis=-1, keep_dims=True)


def _column(g: tf.Tensor) -> tf.Tensor:
    return _ops.ExpandDims(input=widen(densify(g)), axis=-1)
