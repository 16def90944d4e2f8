"""Series through a loop, a conditional or a call: the same op, carrying every order at once."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.trace import Trace
from tfgrads._core.control import lists
from tfgrads._core.control.bodies import Control, can_run_again, is_draw, ops_of, slopes
from tfgrads._core.control.rebuilding import Bodies, derived, rebuilt
from tfgrads._core.control.replay import Replay
from tfgrads._core.control.turns import turn_of
from tfgrads._core.ops.steps import Step, may_vary, with_bodies
from tfgrads._core.rules.provenance import has_pole
from tfgrads._transforms.taylor import expansions
from tfgrads._transforms.taylor.nested import alone
from tfgrads._transforms.taylor.series import Expansion, Opaque, Series
from tfgrads._transforms.taylor.singular import Guard
from tfgrads._transforms.taylor.terms import Term, as_term

# A tensor, its derivatives in order, and perhaps the probe of its `Guard`. None is zero.
Jet = list[Any]


class _Lift(NamedTuple):
    order: int
    is_guarded: bool
    has_probe: bool
    linear_only: bool

    @property
    def width(self) -> int:
        return 1 + self.order + self.has_probe


def expand(series: Series, step: Step) -> Expansion:
    """For any step. One that no series passes through takes backward passes, all by itself."""
    control = step.control or (step.op and Control.of(step.op))
    control = control.with_values() if control and _can_lift(control) else None
    if control is None:
        with contextlib.suppress(Opaque):
            return expansions.expand(series, step)
    jets: dict[int, Jet] = {}
    reached = 0

    def up_to(order: int, is_original: bool) -> dict[int, Jet]:
        if control is not None:
            with contextlib.suppress(Opaque):
                return _lifted(series, control, order, is_original)
        return alone(series, step, order)

    def at(k: int) -> Sequence[Term | None]:
        nonlocal reached
        if k > reached:  # A rule's step may read the lower orders of its own result.
            is_original = series.is_original(step.outputs[0])
            reached = max(k, series.highest) if is_original else k
            jets.update(up_to(reached, is_original))
        return [as_term(jets[id(y)][k]) if id(y) in jets else None for y in step.outputs]

    return Expansion(list(filter(may_vary, control.operands if control else step.inputs)), at)


def _can_lift(control: Control) -> bool:
    *others, last = control.graphs
    has_kept = control.kind == "While" and not turn_of(last).missing
    return all(map(can_run_again, others)) and can_run_again(last, has_kept)


def _lifted(series: Series, control: Control, order: int, is_original: bool) -> dict[int, Jet]:
    """By identity, for the outputs that move."""
    varying = {i for i, x in enumerate(control.operands) if series.varies(x)}
    moving = {i for i, reach in enumerate(control.reach(slopes)) if not reach.isdisjoint(varying)}
    live = [i for i in sorted(moving) if series.is_used(control.outputs[i])]
    if not live:
        return {}
    guard = series.expand if is_original and isinstance(series.expand, Guard) else None
    lift = _Lift(order, bool(guard), bool(guard) and _has_poles(control), series.linear_only)

    def jet(place: int, x: tf.Tensor) -> Jet:
        found = [series.derivative(x, k) for k in range(order + 1)]
        found += [_probe(guard, series, x)] if guard and lift.has_probe else []
        is_carried = control.kind == "While" and place in moving and not control.is_invariant(place)
        return _filled(found, lift) if is_carried else found

    given = [jet(i, x) for i, x in enumerate(control.operands)], _draws(control)
    template = control.bare()

    def compute(operands: list[Jet], draws: list[tf.Tensor]) -> dict[int, Jet]:
        bodies = _Jets(template, moving, lift, draws)
        found = rebuilt(template, operands, {*live, *[0] * bool(draws)}, bodies)
        return {i: found[i] for i in live}

    key = lift, tuple(live), frozenset(moving)
    function = derived(control, key, compute, "series").get_concrete_function(*given)
    if any(map(series.varies, function.captured_inputs)):
        raise Opaque("a custom gradient that reads a tensor from outside its loop or function")
    return {id(control.outputs[i]): jet for i, jet in function(*given).items()}


def _probe(guard: Guard, series: Series, x: tf.Tensor) -> tf.Tensor | None:
    """A gradient of zero would meet its NaN."""
    probe = guard.moving(series, x)
    return probe if probe is None else tf.stop_gradient(probe)


def _draws(control: Control) -> list[tf.Tensor]:
    """The lists in which a loop has kept its noise."""
    body = control.graphs[-1]
    noise = [y for op in filter(is_draw, ops_of(body)) for y in op.outputs]
    return [control.outputs[turn_of(body).stores[id(y)][0]] for y in noise]


def _has_poles(control: Control) -> bool:
    ops = (op for graph in control.graphs for op in with_bodies(ops_of(graph)))
    return any(has_pole(op) for op in ops if not Control.of(op))


def _filled(jet: Jet, lift: _Lift) -> Jet:
    zero = functools.cache(lambda: lists.zeros_like(jet[0]))
    return [zero() if x is None else x for x in [*jet, *[None] * (lift.width - len(jet))]]


class _Jets(Bodies):
    """The bodies of one op, whose outputs at the places `moving` have derivatives."""

    def __init__(
        self, control: Control, moving: set[int], lift: _Lift, draws: Sequence[Any]
    ) -> None:
        self._control, self._moving, self._lift, self._draws = control, moving, lift, draws

    def run(self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]) -> list[Any]:
        lift = self._lift
        jets = [[*(jet or [None]), *[None] * lift.width] for jet in arguments]
        replay = lambda x: Replay(instead=self._recalled(graph, x)).run(graph, x, results)
        primal = [jet[0] for jet in jets]
        if not any(map(may_vary, results)):
            return [[y] for y in replay(primal)]
        copies = lambda x: list(map(tf.identity, replay(x)))
        trace = Trace(copies, primal, taped=False, observed=True, inside=True)
        with trace.resumed():
            probes = [jet[lift.order + 1] for jet in jets]
            guard = Guard(expand, probes) if lift.is_guarded else None
            series = Series(
                trace, [None] * len(jets), guard or expand, lift.linear_only, lift.order
            )
            for x, jet in zip(trace.inputs, jets, strict=True):
                if any(y is not None for y in jet[1:]):
                    series.give(x, lambda k, jet=jet: as_term(jet[k]))  # type: ignore[misc]
            found = [[y] for y in trace.outputs]
            for k in range(1, lift.order + 1):
                for jet in found:
                    jet.append(series.derivative(jet[0], k))
            if guard and lift.has_probe:
                found = [[*jet, _probe(guard, series, jet[0])] for jet in found]
        return found

    def _recalled(self, graph: Any, arguments: Sequence[Any]) -> Any:
        draws = iter(self._draws)

        def kept(y: tf.Tensor) -> tf.Tensor:
            _, counter, offset = turn_of(graph).stores[id(y)]
            return lists.item(next(draws), arguments[counter] + offset, y)

        found = {op: list(map(kept, op.outputs)) for op in filter(is_draw, ops_of(graph))}
        return {op: lambda *_, op=op: found[op] for op in found}

    def tensors(self, place: int, value: Jet) -> list[tf.Tensor]:
        return _filled(value, self._lift) if place in self._moving else value[:1]

    def value(self, place: int, tensors: Sequence[tf.Tensor]) -> Jet:
        return list(tensors)

    def steering(self, value: Jet) -> tf.Tensor:
        return value[0]
