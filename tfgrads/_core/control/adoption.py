"""Giving a loop, a conditional or a call our derivatives as it is made.

The op stays as TensorFlow makes it. That happens within the transforms, and with the rules on
wherever accumulators would fail. One that cannot be run again keeps TensorFlow's own rule.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control import gradients
from tfgrads._core.control.backward import can_keep_turns, keep_turns, of_loop
from tfgrads._core.control.bodies import Control, can_run_again, is_draw, ops_of
from tfgrads._core.control.gradients import ByPlace
from tfgrads._core.control.state import at_home, is_at_home, is_near_home, state, will_compile
from tfgrads._core.control.turns import can_go_inside, has_control_flow
from tfgrads._core.ops.bounds import ZERO
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import may_vary
from tfgrads._core.rules import hooks, tangents
from tfgrads._core.rules.flow import carried
from tfgrads._core.rules.provenance import known
from tfgrads._core.tensors.sparse import densify
from tfgrads._internals import Author


class _Recording(threading.local):
    control: Control | None = None


_recording = _Recording()


@contextlib.contextmanager
def inside(compiles: bool = False) -> Iterator[None]:
    """A block whose control flow gets our derivatives, with the rules on or off."""
    with contextlib.ExitStack() as stack:
        for patch in _PATCHES:
            patch.hold(stack, True)
            stack.callback(patch.hold, stack, False)
        with at_home(compiles=compiles):
            yield


def being_recorded() -> Control | None:
    """The loop, conditional or call that is being put on the tapes, if that is one."""
    return _recording.control


@contextlib.contextmanager
def _as_recorded(control: Control, outputs: Sequence[tf.Tensor] | None) -> Iterator[None]:
    outputs = outputs or ()
    # Under an accumulator TensorFlow calls another function, which gives the tangents too.
    is_plain = not (tf.executing_eagerly() and _internals.tangents_of(control.operands))
    is_known = is_plain or len(outputs) == len(control.outputs)
    before = _recording.control
    _recording.control = dataclasses.replace(control, outputs=outputs) if is_known else None
    try:
        yield
    finally:
        _recording.control = before


def _is_asked(inputs: Sequence[tf.Tensor]) -> bool:
    if is_near_home() and (state.stores or _internals.is_recording()):
        return True
    if not (_PATCHES[0].is_switched_on and _internals.tangents_of(inputs)):
        return False
    # A lone accumulator follows an eager call op by op, and keeps nothing.
    is_alone = _internals.open_accumulators() == 1 and not any(map(_internals.is_taped, inputs))
    return not (tf.executing_eagerly() and is_alone)


def _adopt(unbuilt: _internals.Unbuilt) -> _internals.Maker | None:
    if not tf.inside_function():
        return None
    # Tapes and accumulators learn as it is captured that a tensor stands for an outer one.
    inputs = list(map(tf.compat.v1.get_default_graph().capture, unbuilt.inputs))
    is_loop = unbuilt.carry is not None
    if not _is_asked(inputs):
        return None
    has_tangents = bool(_internals.tangents_of(inputs))
    goes_inside = can_go_inside(unbuilt.graphs, is_loop, may_draw=not has_tangents)
    goes_inside = goes_inside and (not is_loop or can_keep_turns(unbuilt))
    if not (goes_inside or all(map(can_run_again, unbuilt.graphs))):
        return None
    is_sure = is_at_home() and (state.stores or any(map(_internals.is_taped, inputs)))
    if goes_inside and is_loop and (is_sure or any(map(is_draw, ops_of(unbuilt.graphs[-1])))):
        keep_turns(unbuilt)
    compiles = will_compile()

    def make(make_op: Callable[[], Sequence[tf.Tensor]]) -> Sequence[tf.Tensor]:
        with _internals.stop_recording():
            outputs = make_op()
        if outputs:
            op = outputs[0].op
            control = _read(op, compiles)
            rule = lambda user, *g: _in_graph(
                control if user is op else _read(user, compiles), user, g
            )
            if goes_inside:
                _internals.set_graph_gradient(op, rule)
            _record(control, outputs, as_call=not goes_inside)
        return outputs

    return make


def _read(op: tf.Operation, compiles: bool) -> Control:
    control = Control.of(op)
    assert control is not None
    return dataclasses.replace(control.with_values(), must_compile=compiles)


def _call(function: Any, arguments: Sequence[tf.Tensor], stock: Callable[[], Any]) -> Any:
    if not (_is_asked(arguments) and _internals.is_followed(arguments)):
        return stock()
    graph, compiles = function.graph, _internals.is_compiled(function)
    results = _internals.results_of(function)
    control = Control("Call", [graph], list(arguments), results, compiles).with_values()
    if not (results and has_control_flow(graph) and can_run_again(graph)):
        return _internals.WatchedCall(stock(), functools.partial(_as_recorded, control))
    return _internals.PlainCall(
        function, arguments, lambda outputs: _record(control, outputs, True)
    )


def _record(control: Control, outputs: Sequence[tf.Tensor], as_call: bool) -> None:
    """`as_call` says that its gradient is a call, in which it runs again."""
    inputs, operands = [i for i, x in enumerate(control.operands) if may_vary(x)], control.operands
    places = [i for i, y in enumerate(outputs) if may_vary(y) and y.dtype != tf.resource]
    wanted = [i for i in inputs if _internals.is_taped(operands[i])]

    def backward(*upstream: Any) -> list[Any]:
        given, moving = _reached(control, dict(zip(places, upstream, strict=True)), wanted)
        if moving and as_call:
            with inside(control.kind != "Call" and control.must_compile):
                found = gradients.of_call(control, given, moving)
        elif moving:  # A graph's pass wraps each rule for its flows, and a tape's does not.
            rule = lambda *g: list(
                _pullback(control, dict(zip(given, g, strict=True)), moving).values()
            )
            op = _internals.Differentiated(control.kind)
            found = dict(zip(moving, hooks.apply(rule, list(given.values()), op), strict=True))
        else:
            found = {}
        return [found.get(i) for i in inputs]

    def push(_: Any, __: Any, given: Sequence[Any]) -> list[Any]:
        moving = {i: densify(t) for i, t in zip(inputs, given, strict=True) if not _is_still(t)}
        with inside(control.kind != "Call" and control.must_compile):
            found = gradients.pushed(control, moving, _PATCHES[0].is_switched_on)
        return [found.get(i) for i in places]

    sources, targets = [operands[i] for i in inputs], [outputs[i] for i in places]
    forward = lambda *given: tangents.pushed(push, record_of(""), sources, targets, given)
    if targets:
        with _as_recorded(control, outputs):
            has_tangents = _internals.tangents_of(sources)
            _internals.record_operation(
                Author.FUNCTION, targets, sources, backward, forward if has_tangents else None
            )


def _in_graph(control: Control, op: tf.Operation, upstream: Sequence[Any]) -> list[Any]:
    given = {i: g for i, g in enumerate(upstream) if op.outputs[i].dtype != tf.resource}
    given, wanted = _reached(control, given, gradients.wanted_of(op))
    found = _pullback(control, given, wanted) if wanted else {}
    return [found.get(i) for i in range(len(op.inputs))]


def _reached(
    control: Control, upstream: ByPlace, wanted: Collection[int]
) -> tuple[ByPlace, list[int]]:
    """The upstream gradients that count, and the wanted operands that they reach."""
    given = {i: densify(g) for i, g in upstream.items() if not _is_still(g)}
    return given, sorted(gradients.active(control, given, wanted).intersection(wanted))


def _pullback(control: Control, upstream: ByPlace, wanted: Sequence[int]) -> ByPlace:
    with inside(control.must_compile):
        found = (of_loop if control.kind == "While" else gradients.of_branches)(
            control, upstream, wanted
        )
    return {i: found.get(i) for i in wanted}


def _is_still(g: Any) -> bool:
    """Whether this is no gradient, or the zeros that TensorFlow puts in the place of none."""
    if g is None or not may_vary(g):
        return True
    if carried(g) or not isinstance(g, tf.Tensor):
        return False
    if not tf.is_symbolic_tensor(g):
        return g.dtype != tf.variant and _internals.is_unused(g)
    is_filler = g.op.type == "Const" and not any(g is x for x in getattr(g.graph, "inputs", ()))
    is_zero = _internals.is_made_as_zeros(g) or (is_filler and known(g) == ZERO)
    return is_zero and (g.dtype == tf.variant or not _internals.is_followed([g]))


_PATCHES = _internals.patch_control_flow(_adopt, _call)
