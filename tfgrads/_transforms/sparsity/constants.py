"""The constants that a function captures.

A pattern may rely on the zeros of one, and then does not hold for derivatives in that.
"""

import math
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._core.control.bodies import ops_of
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import Step, may_vary, post_order
from tfgrads._core.primitives.attach import Tensors, link, localize
from tfgrads._core.tensors.selection import filled_like, keep_where
from tfgrads._core.tensors.sparse import densify
from tfgrads._transforms.sparsity.facts import Fact, static_shape
from tfgrads._transforms.sparsity.steps import folded, is_repeatable


def values_of(tensors: Tensors) -> list[Any]:
    """For each, an eager tensor with its value if it is computed from constants alone, or None."""

    def sources(y: tf.Tensor) -> Tensors:
        if not tf.is_symbolic_tensor(y):
            return ()
        if y.op.type == "Placeholder":
            return [outer for outer, inner in getattr(y.graph, "captures", ()) if inner is y]
        return y.op.inputs if is_repeatable(y.op) else ()

    def value(y: tf.Tensor, given: list[Fact]) -> Any:
        if y.dtype in (tf.resource, tf.variant):
            return None
        if not tf.is_symbolic_tensor(y):
            return y
        if y.op.type == "Placeholder":
            return given[0].value if given else None
        results = is_repeatable(y.op) and folded(Step.of(y.op), given)
        return results[y.value_index] if results else None

    facts: dict[int, Fact] = {}
    with _internals.aside_eagerly():
        for y in post_order(tensors, sources):
            found = value(y, [facts[id(x)] for x in sources(y)])
            facts[id(y)] = Fact(static_shape(y if found is None else found), found)
    return [facts[id(y)].value for y in tensors]


def decisions(graph: Any) -> dict[tf.Operation, tf.Tensor]:
    """The masks and indices that a graph makes of constant floats, which XLA may round apart."""
    is_deciding = lambda op: record_of(op.type).flat or not may_vary(op.outputs[0])
    ops = [
        op
        for op in ops_of(graph)
        if len(op.outputs) == 1 and any(map(is_differentiable, op.inputs))
    ]
    ops = [op for op in ops if is_deciding(op) and not record_of(op.type).reads_only_shape]
    pairs = zip(ops, values_of([op.outputs[0] for op in ops]), strict=True)
    return {op: value for op, value in pairs if value is not None}


def followed(captures: Tensors) -> frozenset[int]:
    """By identity, those that a tape or an accumulator follows now. They are no constants."""
    return frozenset(id(x) for x in captures if _internals.is_followed([x]))


def guarded(values: Tensors, captures: Tensors, relied: frozenset[int]) -> list[tf.Tensor]:
    """The values of the captures. A graph's later derivative in one that is relied on is NaN."""
    is_exposed = lambda x: id(x) in relied and not tf.executing_eagerly()
    return [
        _with_loud_derivative(y) if is_exposed(x) else y
        for x, y in zip(captures, values, strict=True)
    ]


def _with_loud_derivative(x: tf.Tensor) -> tf.Tensor:
    x = localize(x)
    backward = lambda _: [filled_like(x, math.nan)]
    forward = lambda t: [keep_where(tf.equal(densify(t), 0), densify(t), math.nan)]
    return link([x], [x], backward, forward)[0]
