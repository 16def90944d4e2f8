"""The derivatives of a function that is run again: a branch, a call, or one turn of a loop."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import Control, Places, slopes
from tfgrads._core.control.rebuilding import as_lowered, branched, derived, rebuilt
from tfgrads._core.control.replay import Replay
from tfgrads._core.control.state import at_home
from tfgrads._core.ops.steps import may_vary
from tfgrads._core.primitives.attach import localize
from tfgrads._core.rules import crossing, passes
from tfgrads._core.rules.dependence import Dependence
from tfgrads._core.rules.flow import DROPS
from tfgrads._core.rules.hooks import through_body
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.sparse import densify

# Tensors by the place of the input or output that they belong to.
ByPlace = dict[int, Any]


class _Running(threading.local):
    """The innermost pass of ours: its graph, how many ops that had, and what its sources reach."""

    graph: Any = None
    size = 0
    dependence: Dependence | None = None


_running = _Running()


def wanted_of(op: tf.Operation) -> list[int]:
    """The inputs of an op whose gradients the pass that is at work may need."""
    is_ours = op.graph is _running.graph and _internals.position_of(op) <= _running.size
    here = passes.innermost()
    # A body's pass only guesses which of its inputs are still, and is kept for later calls.
    known = here.dependence if here and here.body is None and here.graph is op.graph else None
    dependence = _running.dependence if is_ours else known
    is_still = dependence.is_still if dependence else lambda _: False
    return [i for i, x in enumerate(op.inputs) if may_vary(x) and not is_still(x)]


def gradients(targets: Sequence[Any], sources: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
    """A part of the pass that is at work, between tensors of the graph that is being built."""
    if not (targets and sources):
        return [None] * len(sources)
    before, graph = dict(vars(_running)), tf.compat.v1.get_default_graph()
    dependence = Dependence(set(map(id, sources)))
    vars(_running).update(graph=graph, size=graph.version, dependence=dependence)
    try:
        return _internals.bare_gradients(targets, sources, upstream)
    finally:
        vars(_running).clear()
        vars(_running).update(before)


def through(
    body: Any,
    targets: Sequence[Any],
    sources: Sequence[Any],
    upstream: Sequence[Any],
    carried: int = 0,
    listed: Collection[int] = (),
) -> list[Any]:
    """`gradients` in a copy of a body, with flows. Those at the places `listed` go into lists."""
    targets, outer = list(map(localize, targets)), passes.innermost()
    if outer is None:
        return gradients(targets, sources, upstream)

    def run(upstream: Sequence[Any]) -> list[Any]:
        found = enumerate(gradients(targets, sources, upstream))
        return [
            crossing.written(g, DROPS * (i in listed and outer.has_inner_pole)) for i, g in found
        ]

    upstream = list(map(tf.identity, upstream))
    return through_body(run, list(sources), targets, upstream, body, carried, is_copy=True)


def active(control: Control, upstream: Collection[int], wanted: Collection[int]) -> Places:
    """The operands that lie between the wanted ones and the outputs that have gradients."""
    reach = control.reach(slopes)
    reached = frozenset[int]().union(*(reach[i] for i in upstream))
    if control.kind == "While":
        return frozenset(i for i in reached if not reach[i].isdisjoint(wanted))
    return reached.intersection(wanted)


def filled(g: Any, like: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(like) if g is None else shaped_like(densify(g), like)


def of_branches(control: Control, upstream: ByPlace, wanted: Collection[int]) -> ByPlace:
    """A conditional whose branches run the original's again, and differentiate them."""

    def pulled(graph: Any) -> ByPlace:
        again = lambda x: Replay().run(graph, x[1:], [graph.outputs[i] for i in upstream])
        return _pulled(graph, again, control.operands, list(upstream.values()), wanted)

    with as_lowered(control):
        return branched(control, control.operands[0], pulled)


def of_call(control: Control, upstream: ByPlace, wanted: Collection[int]) -> ByPlace:
    """A call that runs the op again and differentiates it, whichever rules its loops have."""
    graph, used = control.graphs[-1], sorted(upstream)
    template = control.bare()

    def backward(given: list[Any], operands: list[Any]) -> ByPlace:
        again = lambda x: list(rebuilt(template, x, used, Replay()).values())
        return _pulled(graph, again, operands, given, wanted)

    here = passes.innermost()
    key = tuple(used), tuple(wanted), bool(here and here.is_mirrored)
    given, operands = [upstream[i] for i in used], list(control.operands)
    name = _internals.backward_name(graph)
    function = derived(control, key, backward, name).get_concrete_function(given, operands)
    return _internals.call_with_captures(function, given, [*operands, *function.captured_inputs])


def _pulled(
    graph: Any,
    again: Callable[[list[Any]], list[Any]],
    operands: Sequence[Any],
    upstream: list[Any],
    wanted: Collection[int],
) -> ByPlace:
    arguments = [tf.identity(x) if i in wanted else x for i, x in enumerate(operands)]
    with at_home(stores=True):
        targets = again(arguments)
    found = through(graph, targets, [arguments[i] for i in wanted], upstream)
    return {i: filled(g, arguments[i]) for i, g in zip(wanted, found, strict=True)}


def run_again(
    control: Control, live: Collection[int], wanted: Collection[int]
) -> tuple[ByPlace, Callable[[ByPlace], ByPlace]]:
    """The outputs of a copy whose loops keep all that they need to, and its pullback."""
    operands = [tf.identity(x) if i in wanted else x for i, x in enumerate(control.operands)]
    with at_home(stores=True):
        outputs = rebuilt(control, operands, live, Replay())

    def pullback(upstream: ByPlace) -> ByPlace:
        targets = [localize(outputs[i]) for i in upstream]
        found = gradients(targets, [operands[i] for i in wanted], list(upstream.values()))
        return {i: g for i, g in zip(wanted, found, strict=True) if g is not None}

    return outputs, pullback


def pushed(control: Control, tangents: ByPlace, has_rules: bool) -> ByPlace:
    """The tangents of the outputs, from a call that transposes the pullback."""
    moving, reach = sorted(tangents), control.reach(slopes)
    numbers = (i for i, y in enumerate(control.outputs) if may_vary(y) and y.dtype != tf.resource)
    live = [i for i in numbers if not reach[i].isdisjoint(moving)]
    if not live:
        return {}
    template = control.bare()
    in_a_pass = passes.backward_pass if has_rules else contextlib.nullcontext

    def forward(operands: list[Any], given: ByPlace) -> ByPlace:
        again = dataclasses.replace(template, operands=operands)
        outputs, pullback = run_again(again, live, moving)
        dummy = lambda y: tf.zeros_like(y) if y.dtype == tf.variant else tf.ones_like(y)
        dummies = {i: tf.identity(dummy(y)) for i, y in outputs.items()}
        with at_home(stores=True), in_a_pass([]):
            linear = pullback(dummies)

        def transpose() -> list[Any]:
            targets, sources = list(map(densify, linear.values())), list(dummies.values())
            with in_a_pass(sources):
                return gradients(targets, sources, [given[i] for i in linear])

        found = passes.transposed(transpose)
        return {i: filled(t, outputs[i]) for i, t in zip(dummies, found, strict=True)}

    operands = list(control.operands)
    shaped = lambda t, x: t if x.dtype == tf.resource else shaped_like(t, x)
    given = {i: shaped(t, operands[i]) for i, t in tangents.items()}
    function = derived(control, tuple(moving), forward, "tangents")
    return function.get_concrete_function(operands, given)(operands, given)
