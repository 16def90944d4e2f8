"""Softmax, log-softmax and their cross entropies.

Each gradient sums to 0 along the classes. Where one probability is near 1, its own entry is a
difference of nearly equal numbers, while the others are accurate. So what the plain formula sums to
is that entry's error, and taking it off restores every digit: one step of iterative refinement.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.absorbing import times, times_saturating, unless_nan
from tfgrads._core.rules.declare import Partial, formula, is_wanted, rule
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import shaped_like, stretched
from tfgrads._core.tensors.placement import is_on_cpu
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import densify
from tfgrads._core.tensors.xla import is_compiling
from tfgrads._rules.nn.windows import expected_count

_ops = tf.raw_ops
Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# Up to this probability, the plain formulas lose at most four bits.
_SATURATED = 15 / 16
# From this many elements on, a graph saves time by looking for saturation before it refines.
_WORTH_A_LOOK = 2**18


@formula("Softmax", widened=True)
def softmax(out: tf.Tensor) -> Partial:
    """Accurate when saturated; masked classes and unused rows absorb."""

    def gradient(g: tf.Tensor, product: Product) -> tf.Tensor:
        """p (g − ⟨p, g⟩)."""
        centred = _ops.Sub(x=g, y=_total(product(out, g)))
        return _refined(product(out, centred), out, product)

    return lambda g: _absorbing(lambda product: gradient(g, product))


@formula("LogSoftmax", widened=True)
def log_softmax(out: tf.Tensor) -> Partial:
    """Accurate when saturated; masked classes and unused rows absorb."""
    p = _ops.Exp(x=out)

    def gradient(g: tf.Tensor, product: Product) -> tf.Tensor:
        """g − p Σg."""
        return _refined(_balanced(g, p, product), p, product)

    return lambda g: _absorbing(lambda product: gradient(g, product))


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: tf.Operation, g: tf.Tensor, g_excess: tf.Tensor) -> list[tf.Tensor | None]:
    """Right for labels of any sum, in the labels at higher orders, and when saturated."""
    x, labels = _internals.inputs_behind(op.outputs[1], op.type) or op.inputs
    excess, g = widen(op.outputs[1]), _column(g)  # The second output is p − labels.
    logits = stretched(widen(x), excess)
    is_second_order = not _internals.is_unused(g_excess)

    def in_logits() -> tf.Tensor:
        """p Σlabels − labels."""
        p = _ops.Softmax(logits=logits) if labels is None else excess + widen(labels)
        share = times(excess - p * _total(excess), g)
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


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(
    op: tf.Operation, g: tf.Tensor, g_excess: tf.Tensor
) -> list[tf.Tensor | None]:
    """Accurate when saturated; unused rows absorb."""
    x, labels = _internals.inputs_behind(op.outputs[1], op.type) or op.inputs
    excess = widen(op.outputs[1])  # p, less 1 at the label.
    if labels is None and _may_be_certain(excess):
        excess -= _ops.Softmax(logits=widen(x)) * _total(excess)
    share = times(excess, _column(g))
    if labels is not None:  # Take each row's sum off its label's entry, in place.
        entries = tf.stack([tf.range(tf.size(labels, labels.dtype)), labels], 1)
        errors = times(tf.reduce_sum(excess, 1), widen(densify(g)))
        share = assume(tf.tensor_scatter_nd_sub(share, entries, errors), known(share))
    if not _internals.is_unused(g_excess):
        share += _through_softmax(widen(x), g_excess)
    return [narrow(share, x.dtype), None]


def _absorbing(gradient: Callable[[Product], tf.Tensor]) -> tf.Tensor:
    plain = lambda p, g: _ops.Mul(x=g, y=p)
    return unless_nan(lambda: gradient(plain), lambda: gradient(times_saturating))


def _balanced(g: tf.Tensor, p: tf.Tensor, product: Product) -> tf.Tensor:
    """g − p Σg, which sums to 0."""
    return _ops.Sub(x=g, y=product(p, _total(g)))


def _refined(d: tf.Tensor, p: tf.Tensor, product: Product) -> tf.Tensor:
    """A gradient that should sum to 0, balanced again if p may be saturated."""
    if (values := _internals.host_array(p)) is not None:
        return d if np.max(values, initial=0) <= _SATURATED else _balanced(d, p, product)
    is_large = p.shape.rank and expected_count(p.shape) >= _WORTH_A_LOOK
    if not is_large or is_compiling() or not is_on_cpu(p):
        return _balanced(d, p, product)

    def compute(d: tf.Tensor, p: tf.Tensor) -> Tensors:
        return [either(tf.reduce_max(p) <= _SATURATED, lambda: d, lambda: _balanced(d, p, product))]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        """That of the refining branch, so that no conditional is differentiated."""
        (d, p), v = inputs, densify(upstream[0])
        return [v - _total(product(p, v)), times(-_total(d), v)]

    return assume(shaped_like(attach(compute, [d, p], pullback)[0], d), known(d))


def _through_softmax(logits: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    return softmax(_ops.Softmax(logits=logits))(widen(densify(g)))


def _may_be_certain(excess: tf.Tensor) -> bool:
    """Whether the probability of some row's label may be saturated."""
    values = _internals.host_array(excess)
    return values is None or not (np.min(values, axis=1, initial=0) <= _SATURATED - 1).all()


def _total(x: tf.Tensor) -> tf.Tensor:
    return _ops.Sum(input=x, axis=-1, keep_dims=True)


def _column(g: tf.Tensor) -> tf.Tensor:
    return _ops.ExpandDims(input=widen(densify(g)), axis=-1)
