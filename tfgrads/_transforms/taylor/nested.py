"""Derivatives along a direction by backward passes through each other, where no series passes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense, fresh, is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.steps import Step, may_vary
from tfgrads._core.rules.passes import transposed
from tfgrads._transforms.taylor.series import Opaque, Series


def nested(trace: Trace, tangents: Sequence[Any], order: int) -> list[list[Any]]:
    """The outputs' derivatives of orders 1 to `order`. Call it while the trace is resumed.

    With φ = ⟨u, f⟩ for a dummy u, each pass turns ∇φ⁽ᵏ⁾ into ∇φ⁽ᵏ⁺¹⁾ and into ∂φ⁽ᵏ⁺¹⁾/∂u,
    which is f⁽ᵏ⁺¹⁾. A tangent may be one of the inputs, and so move in its turn.
    """
    is_list = lambda x: isinstance(x, tf.Tensor) and x.dtype == tf.variant
    pairs = zip(trace.ones(), trace.outputs, strict=True)
    dummies = [fresh(tf.zeros_like(y) if is_list(y) else u) for u, y in pairs]
    trace.watch(dummies)
    kinds = [(u.shape.num_elements(), u.dtype.is_floating) for u in dummies if u is not None]
    is_complex = any(is_differentiable(x) and x.dtype.is_complex for x in trace.inputs)
    is_scalar = kinds == [(1, True)] and not (is_complex or any(map(is_list, trace.inputs)))
    gradient, found = trace.pull(dummies), []
    for k in range(1, order + 1):
        slope = [fresh(g if g is None else dense(g, None)) for g in gradient]
        if is_scalar:  # This saves a pass, for which some op may have no rule.
            pairs = zip(slope, tangents, strict=True)
            terms = [tf.reduce_sum(g * v) for g, v in pairs if not (g is None or v is None)]
            found.append([u if u is None else _added(terms, u) for u in dummies])
        else:
            push = functools.partial(trace.pull_between, slope, dummies, tangents)
            found.append(transposed(push))
        if k < order:
            moved = {id(v): g for g, v in zip(slope, tangents, strict=True)}
            pulled = zip(
                trace.pull_between(slope, trace.inputs, tangents), trace.inputs, strict=True
            )
            gradient = [_sum(g, moved.get(id(x))) for g, x in pulled]
    return found


def alone(series: Series, step: Step, order: int) -> dict[int, list[Any]]:
    """By identity, a step's outputs with their derivatives, from passes through that step only."""
    is_python = "PyFunc" in step.type
    outputs = [y for y in step.outputs if may_vary(y) and series.is_used(y)]
    makes_handle = any(y.dtype == tf.resource for y in outputs)
    if series.linear_only or makes_handle or not (step.backward or is_python):
        raise Opaque(step.type or step.function)
    moving = {id(x): x for x in step.inputs if series.varies(x)}.values()
    curves = [[x, *(fresh(series.derivative(x, k + 1)) for k in range(order))] for x in moving]
    pairs = [pair for curve in curves for pair in itertools.pairwise(curve) if pair[0] is not None]
    op = step.type, list(step.inputs), step.flat_attributes, list(step.outputs)
    rule = step.backward or (lambda *g: _internals.apply_rule(op, (), g))

    def again(_: Any) -> list[tf.Tensor]:  # The new tape knows of no path between its sources.
        _internals.record_for_tapes(step.outputs, step.inputs, rule)
        return outputs

    trace = Trace(again, [x for x, _ in pairs], isolate=False, persistent=True)
    with trace.resumed():
        found = nested(trace, [v for _, v in pairs], order)
    return {
        id(y): [y, *(dense(d, None) for d in jet)] for y, *jet in zip(outputs, *found, strict=True)
    }


def _sum(*gradients: Any) -> Any:
    found = [dense(g, None) for g in gradients if g is not None]
    return tf.add_n(found) if len(found) > 1 else next(iter(found), None)


def _added(terms: list[tf.Tensor], like: tf.Tensor) -> tf.Tensor | None:
    if not terms:
        return None
    return tf.reshape(tf.add_n([tf.cast(x, like.dtype) for x in terms]), like.shape)
