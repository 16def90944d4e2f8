"""The patches by which every rule runs as a `Passage`, and flows reach through functions."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import NONE, record_of
from tfgrads._core.ops.steps import runs_functions, with_bodies
from tfgrads._core.rules import crossing, masks
from tfgrads._core.rules.declare import RULES
from tfgrads._core.rules.dependence import (
    Dependence,
    idle_inputs,
    note_call,
)
from tfgrads._core.rules.flow import (
    CURVATURE,
    DROPS,
    KINKED,
    LOGGED,
    POLE,
    VANISHES,
    carried,
    carrying,
    facts_of,
    flow_of,
    is_number,
)
from tfgrads._core.rules.passage import Passage, Rule, current, listed
from tfgrads._core.rules.passes import (
    Pass,
    backward_pass,
    innermost,
    is_control_flow,
    is_mask,
    summed,
)
from tfgrads._core.rules.recomputation import recomputing

_of_functions: "weakref.WeakKeyDictionary[tf.Graph, _Summary]" = weakref.WeakKeyDictionary()


def apply(rule: Rule, upstream: Sequence[Any], op: _internals.Differentiated) -> Any:
    """Run an op's rule, or with no type someone's custom gradient."""
    op_type = op.type
    here, record = innermost(), record_of(op_type)
    if here and not tf.executing_eagerly():
        here.reach(upstream)
    if here is None or op_type == "PartitionedCall" or op_type == "StatefulPartitionedCall":
        return rule(*upstream)  # A call is seen when its backward function runs.
    has_bodies, has_lists = is_control_flow(op_type), op_type.startswith("TensorList")
    if (has_bodies or has_lists) and not tf.executing_eagerly() and here.has_inner_pole:
        upstream = [crossing.written(g, DROPS) for g in upstream]
    is_traced = not (tf.executing_eagerly() or here.transposes)
    is_of_a_rule = is_traced and _internals.is_from_a_rule(op.name)
    is_slope = (is_of_a_rule and not here.is_strict) or (here.is_mirrored and bool(here.body))
    passage = Passage(rule, upstream, record, has_bodies or _is_repeatable(op_type), is_slope)
    if has_bodies:
        passage.drop()
        passage.is_curvature |= here.is_mirrored
        here.fixed = _fixed_inputs(here, op)
        results = passage.call(upstream)
        passage.rule = lambda *probes: _internals.copied(listed(results), upstream, probes)
        _leave(passage, results)
    elif not here.lists.isdisjoint(passage.flows):  # What a list holds has crossed with it.
        results = rule(*upstream)
        _enter(here, listed(results), passage.facts & ~KINKED)
    elif has_lists:
        passage.drop()
        _leave(passage, results := passage.call(upstream))
    else:
        has_products = op_type in RULES
        if is_traced and not is_of_a_rule and record.linear == NONE:
            _recall(here, passage, op)
        if not has_products and passage.facts & DROPS:  # For its products, at the next order.
            masks.mark(g for g in upstream if is_number(g) and flow_of(g).facts & DROPS)
        passage.assume(has_products, record.mixes and _has_mask(op, record.factors))
        results = passage.run()
    return results


def _recall(here: Pass, passage: Passage, op: _internals.Differentiated) -> None:
    """A pass that is not strict cannot tell its zeros apart, so it is as loud as the first was."""
    tensors = [x for x in (*op.outputs, *op.inputs) if tf.is_symbolic_tensor(x)]
    is_dense = len(passage.upstream) == 1 and isinstance(passage.upstream[0], tf.Tensor)
    if not (tensors and is_dense and is_number(passage.upstream[0])):
        return
    first = vars(tensors[0]).setdefault("_tfgrads_first_flows", {})
    key = op.type, *map(id, tensors)
    if key in first and not (here.is_mirrored or here.is_strict):
        passage.keep_also(first[key])
    elif tensors[0].graph is here.graph:
        first.setdefault(key, passage.flows[0])


def _fixed_inputs(here: Pass, op: _internals.Differentiated) -> Collection[int]:
    if here.transposes or here.dependence is None:
        return () if here.transposes else op.fixed
    return [i for i, x in enumerate(op.inputs) if here.dependence.is_still(x)]


def _has_mask(op: _internals.Differentiated, factors: Sequence[int]) -> bool:
    pairs = itertools.permutations(factors, 2) if len(op.inputs) > max(factors, default=0) else ()
    return any(is_mask(op.inputs[i], op.inputs[j], i not in op.fixed) for i, j in pairs)


def _on_tape(run: Callable[[], Any], sources: Sequence[Any], targets: Sequence[Any]) -> Any:
    with backward_pass(sources, targets) as here, recomputing(here):
        gradients = run()
    return _finished(gradients)


def _in_graph(run: Rule, sources: list[Any], targets: list[Any], upstream: Any, body: Any) -> Any:
    graph, outer = tf.compat.v1.get_default_graph(), innermost()
    if body is None or body is graph or upstream is None:
        with backward_pass(sources, targets) as here, recomputing(here):
            here.dependence = Dependence(here.sources)
            gradients = run(upstream)
        return _finished(gradients)
    is_loop = _internals.is_loop_gradient(graph)
    fixed = outer.fixed if outer and not _internals.is_backward_function(graph) else ()
    idle = set(map(id, idle_inputs(body, fixed, is_loop)))
    sources = [x for x in sources if id(x) not in idle]
    return through_body(run, sources, targets, upstream, body, len(upstream) * is_loop)


def through_body(
    run: Rule,
    sources: list[Any],
    targets: list[Any],
    upstream: Any,
    body: Any,
    carried: int,
    is_copy: bool = False,
) -> Any:
    """`run(upstream)`, the backward pass of a function, a branch or one turn of a loop.

    The first `carried` gradients are the upstream gradients of the next turn. With `is_copy`, the
    sources and targets are those of a copy of the body, in the graph that is being built.
    """
    graph, caller, outer = tf.compat.v1.get_default_graph(), current(), innermost()
    # A function's backward pass is kept for any caller. That of control flow has just the one.
    is_function = _internals.is_backward_function(graph)
    is_written = is_function or (outer and outer.has_inner_pole)
    with backward_pass(sources, targets, body) as here:
        here.dependence = Dependence(here.sources, body)
        upstream = [tf.identity(g) if _is_captured(g, graph) else g for g in upstream]
        if is_copy and outer and outer.is_mirrored:
            here.is_mirrored, is_written = True, False
            _enter(here, upstream, DROPS | CURVATURE)
        elif is_function:
            upstream = _into_function(here, upstream, targets, body, is_copy)
        else:
            here.transposes |= bool(outer and outer.transposes)
            facts = (caller.first_facts if caller else 0) | DROPS | VANISHES | LOGGED
            facts &= ~KINKED if facts & POLE else ~0
            _enter(here, upstream, facts if is_written else facts & ~(VANISHES | LOGGED))
        with recomputing(here):
            gradients = run(upstream)
        found = facts_of(flow_of(g) for g in gradients if g is not None)
        if is_written:
            gradients = _carried_round(upstream[:carried], gradients)
    types = {op.type for op in with_bodies(graph.get_operations())}
    is_repeatable = all(runs_functions(name) or _is_repeatable(name) for name in types)
    if is_function:
        _of_functions[graph] = _Summary(here.reads, found, is_repeatable)
    elif caller:
        caller.facts |= found
        caller.is_repeatable &= is_repeatable
    return gradients


def _into_function(
    here: Pass, upstream: list[Any], targets: list[Any], body: Any, is_copy: bool
) -> list[Any]:
    """Assume the worst of a caller only where the function's results could make it matter."""
    is_nested = _internals.is_nested_forward_mode(body)  # The op's first tangent has met its pole.
    if _internals.is_backward_function(body):  # Its factors are slopes, unless they select already.
        here.dependence, here.is_strict = None, not is_nested
    if _internals.is_tangent_function(body):  # A pole that hides here would show nowhere else.
        here.is_strict = True
    _enter(here, upstream, DROPS | VANISHES | CURVATURE * is_nested)
    results = _internals.results_for_users(body)
    for_users = set(map(id, targets if is_copy and results else results))
    pairs = zip(upstream, targets, strict=True)
    return [crossing.of_result(g, y, here.note) if id(y) in for_users else g for g, y in pairs]


class _Summary(NamedTuple):
    """Of a function's backward pass: what must be written, and what its results have."""

    reads: int
    facts: int
    is_repeatable: bool


def _in_call(run: Rule, upstream: Sequence[Any], captures: Sequence[Any], function: Any) -> Any:
    here, graph = innermost(), function.graph
    is_users = here is None and current() is None and not _internals.is_backward_function(graph)
    note_call(function, [*upstream, *captures], is_users)
    if is_users and _internals.could_possibly_record():
        return crossing.with_tangents(run, upstream)
    if here and not tf.executing_eagerly():
        here.reach(upstream)
    inner = here and _of_functions.get(graph)
    if not (here and inner and here.graph is tf.compat.v1.get_default_graph()):
        return run(*upstream)
    rule = lambda *gradients: run(*(crossing.written(g, inner.reads) for g in gradients))
    passage = Passage(rule, upstream, record_of(""), inner.is_repeatable)
    passage.drop()
    passage.facts |= inner.facts
    results = passage.call(upstream)
    _leave(passage, results)
    return results


def _carried_round(upstream: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """A loop's results, written for its next turn. Writing one may read another."""
    found, pending = list(gradients), set(range(len(upstream)))
    while asked := [i for i in pending if (f := carried(upstream[i])) and f.has_probe(DROPS)]:
        pending.difference_update(asked)
        for i in sorted(asked):
            found[i] = crossing.written(found[i], DROPS)
    return found


def _enter(here: Pass, gradients: Sequence[Any], facts: int) -> None:
    for g in gradients:
        if isinstance(g, tf.Tensor):
            carrying(g, flow := crossing.read(g, facts, here.note))
            if not is_number(g):
                here.lists.add(flow)


def _leave(passage: Passage, results: Any) -> None:
    """With no pole on the way, whatever comes out infinite is a kink."""
    is_kinked = passage.facts & (KINKED | POLE) == KINKED
    passage.give(results)
    for g in listed(results) if is_kinked else ():
        if isinstance(g, tf.Tensor) and not g.dtype.is_complex and (flow := carried(g)):
            carrying(g, crossing.with_kinks(g, flow))


def _finished(gradients: Any) -> Any:
    """What the user gets keeps nothing alive, and selects by its zeros if it comes back."""
    if innermost() is None:
        for g in gradients:
            carrying(g, None)
    return gradients


@functools.cache
def _is_repeatable(op_type: str) -> bool:
    """Whether an op's rule can run twice, and on NaN."""
    definition = _internals.op_definition(op_type)
    if not definition or runs_functions(op_type) or "PyFunc" in op_type:
        return False
    return not definition.is_stateful or op_type in _internals.ONLY_READING


def _is_captured(g: Any, graph: tf.Graph) -> bool:
    return isinstance(g, tf.Tensor) and getattr(g, "graph", None) is not graph


_internals.patch_rules(apply)
_internals.patch_sums(summed)
_internals.patch_passes(_on_tape, _in_graph, _in_call)
