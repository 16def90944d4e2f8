"""Carrying a flow into a function, a branch or a loop, where a gradient is only its values.

An accident crosses as −0 and a dropped zero as +0. A kink crosses as ±∞, and any other infinity
as NaN. Each is written only if the other side may read it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.bounds import Origin
from tfgrads._core.rules.flow import (
    DROPS,
    KINKED,
    LOGGED,
    POLE,
    VANISHES,
    Flow,
    accidents,
    aside,
    carried,
    carrying,
    flow_of,
    is_marked,
    nan_where,
    whole,
)
from tfgrads._core.rules.provenance import known
from tfgrads._core.tensors.inspection import may_be_infinite, may_be_zero
from tfgrads._core.tensors.predicates import is_nonzero


def written(g: Any, wanted: int) -> Any:
    """g, with the same derivatives and flow, from which `read` recovers the facts `wanted`."""
    if not (_is_real(g) and wanted):
        return g
    flow, given = flow_of(g), g
    if wanted & KINKED and flow.facts & POLE and may_be_infinite(g):
        with aside():
            is_spoiled = tf.math.is_inf(g)
            if flow.facts & KINKED:
                is_spoiled &= ~is_marked(flow, KINKED)
            spoiler = nan_where(is_spoiled, g.dtype)
        g = g + spoiler
    if wanted & (DROPS | LOGGED) and may_be_zero(g):
        may_be_lost = flow.facts & VANISHES and (wanted & DROPS or flow.facts & LOGGED)
        with aside():  # An optimizer would fold a sum with constant zeros.
            is_lost = accidents(g, flow) if may_be_lost else tf.math.is_nan(g)
            infinity = tf.constant(math.inf, g.dtype)
            zero = tf.math.reciprocal(tf.where(is_lost, -infinity, infinity))
        g = -(-(g + zero) - zero)  # A sum of zeros is −0 only if both are.
    return g if g is given else carrying(g, flow)


def read(g: Any, facts: int, on_use: Callable[[int], None] = lambda _: None) -> Flow:
    """The flow of a gradient that has crossed. `on_use` hears which facts it had to bring."""

    def compute(fact: int) -> Any:
        if not _is_real(g):
            return None if g.dtype.is_complex and fact == KINKED else g
        on_use(fact)
        if fact == KINKED:
            return nan_where(tf.math.is_inf(g), g.dtype)
        is_lost = tf.math.reciprocal(g) < 0 if facts & VANISHES else False
        return nan_where(is_nonzero(g) | is_lost, g.dtype)

    return Flow(g, facts, compute)


def of_result(g: Any, y: tf.Tensor, on_use: Callable[[int], None]) -> Any:
    """The gradient of a function's result y, whose caller may take its logarithm or its root."""
    if not _is_real(g):
        return g
    fact, facts = known(y), flow_of(g).facts
    flow = read(g, facts | KINKED * (fact.low == 0), on_use)
    if fact.origin > Origin.UNDEFINED:
        with aside():
            is_lost = accidents(g, read(g, facts, lambda _: on_use(LOGGED)))
            spoiler = nan_where(is_lost & tf.math.is_inf(y), g.dtype)
        g = g + spoiler
    return carrying(g, flow)


def _is_real(g: Any) -> bool:
    return isinstance(g, tf.Tensor) and g.dtype.is_floating


def with_kinks(g: tf.Tensor, flow: Flow) -> Flow:
    """The flow of a result that has crossed back, and whose infinities are all kinks."""
    if not _is_real(g):  # The op that empties a tensor list looks for them.
        return flow.with_kinks(g, lambda: flow.probe(KINKED))
    if not may_be_infinite(g):
        return flow
    with aside():
        kinks = nan_where(tf.math.is_inf(g), g.dtype)
    return flow.with_kinks(g, lambda: kinks)


def with_tangents(call: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call a function under accumulators. Any zero tangent that it gives may be an accident."""

    def entering(x: Any) -> Any:
        if not (_is_real(x) and any(map(may_be_zero, _internals.tangents_of([x])))):
            return x
        with _internals.stop_recording():
            copy = tf.identity(x)
        forward = lambda t: [written(t, DROPS)]
        _internals.record_operation(_internals.Author.COPY, [copy], [x], lambda g: [g], forward)
        return copy

    results = call(*map(entering, args))
    outputs = filter(_is_real, tf.nest.flatten(results, expand_composites=True))
    for t in _internals.tangents_of(list(outputs)):
        carrying(t, carried(t) or whole(t, VANISHES))
    return results
