"""Flows that are told from a rule's tensors, where running it again is costly or not allowed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.flow import (
    DROPS,
    KINKED,
    VANISHES,
    Flow,
    accidents,
    is_marked,
    is_number,
    is_tame,
    nan_where,
)
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.sparse import densify

# Upstream gradients with their flows.
Given = Sequence[tuple[Any, Flow]]


def by_zeros(
    g: Any,
    facts: int,
    given: Given,
    twins: Sequence[Flow] = (),
    within: Callable[[int], Any] | None = None,
) -> Flow:
    """The zeros of g were dropped, unless an accident upstream may have reached them.

    Those of `twins` reach element by element. No accident reaches beyond the probe `within`.
    """
    if not is_number(g):
        return Flow(g, facts & ~KINKED, lambda _: g)
    lost = [(u, flow) for u, flow in given if flow.facts & VANISHES and flow not in twins]
    kept = g
    if tf.executing_eagerly():  # A flow that held its own tensor would be a cycle.
        with _internals.stop_recording():
            kept = tf.nest.map_structure(tf.identity, g, expand_composites=True)

    def compute(fact: int) -> tf.Tensor:
        marks = [is_marked(flow, DROPS) for flow in twins]
        marks += [_spread(accidents(u, flow), u, kept) for u, flow in lost]
        support = functools.reduce(tf.logical_or, marks, is_nonzero(densify(kept)))
        if within and lost:
            support &= ~is_finite(densify(within(fact)))
        return nan_where(support, kept.dtype)

    return Flow(g, facts & ~KINKED, compute, [*twins, *(flow for _, flow in lost)])


def by_rows(g: Any, facts: int, u: Any, source: Flow) -> Flow | None:
    """For a dense product of matrices, which keeps a row if anything of it was kept."""

    def compute(_: int) -> tf.Tensor:
        rows = _spread(is_marked(source, DROPS), u, g)
        return nan_where(tf.broadcast_to(rows, tf.shape(g)), g.dtype)

    return Flow(g, facts & ~KINKED, compute, [source]) if _shared_axes(u, g) else None


def with_mixed_kinks(g: Any, flow: Flow, u: Any, source: Flow) -> Flow:
    """Through a product of matrices, as for a weighted norm, if no other infinity goes in."""

    def kinks() -> tf.Tensor:
        is_pure = tf.reduce_all(is_tame(u, source)) & tf.reduce_any(is_marked(source, KINKED))
        return nan_where(is_pure & ~is_finite(densify(g)), g.dtype)

    return flow.with_kinks(g, kinks, source) if is_number(g) else flow


def _spread(marks: tf.Tensor, u: Any, g: Any) -> tf.Tensor:
    """Marks on u, on all of g that they may reach."""
    if not (shared := _shared_axes(u, g)):
        return tf.reduce_any(marks)
    rows = tf.reduce_any(marks, list(range(shared, u.shape.rank)))
    return rows[(..., *[None] * (g.shape.rank - shared))]


def _shared_axes(u: Any, g: Any) -> int:
    """How many leading axes of u the op that made g is known to keep apart."""
    is_ranked = all(tf.is_symbolic_tensor(x) and x.shape.rank for x in (u, g))
    if not (is_ranked and any(x is u for x in g.op.inputs)):
        return 0
    op, rank = g.op, u.shape.rank
    if op.type == "Einsum":
        operands, result = op.get_attr("equation").decode().split("->")
        own = operands.split(",")[op.inputs[0] is not u]
        is_same = (a == b != "." for a, b in zip(own, result, strict=False))
        return len(list(itertools.takewhile(bool, is_same)))
    if op.type.startswith(("MatMul", "BatchMatMul")) and op.inputs[0] is u and rank == g.shape.rank:
        is_flipped = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return 0 if is_flipped or list(u.shape[:-1]) != list(g.shape[:-1]) else rank - 1
    return int("BackpropInput" in op.type)
