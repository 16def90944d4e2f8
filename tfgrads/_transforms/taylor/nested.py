"""Derivatives along a direction by backward passes through each other, where no series passes."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.structures import dense, fresh, is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.rules.passes import transposed


def nested(trace: Trace, tangents: Sequence[Any], order: int) -> list[list[Any]]:
    """The outputs' derivatives of orders 1 to `order`. Call it while the trace is resumed.

    With φ = ⟨u, f⟩ for a dummy u, each pass turns ∇φ⁽ᵏ⁾ into ∇φ⁽ᵏ⁺¹⁾ and into ∂φ⁽ᵏ⁺¹⁾/∂u,
    which is f⁽ᵏ⁺¹⁾.
    """
    dummies = list(map(fresh, trace.ones()))
    trace.watch(dummies)
    kinds = [(u.shape.num_elements(), u.dtype.is_floating) for u in dummies if u is not None]
    is_complex = any(is_differentiable(x) and x.dtype.is_complex for x in trace.inputs)
    is_scalar = kinds == [(1, True)] and not is_complex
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
        gradient = trace.pull_between(slope, trace.inputs, tangents) if k < order else []
    return found


def _added(terms: list[tf.Tensor], like: tf.Tensor) -> tf.Tensor | None:
    if not terms:
        return None
    return tf.reshape(tf.add_n([tf.cast(x, like.dtype) for x in terms]), like.shape)
