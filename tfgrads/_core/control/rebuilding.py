"""The same loop, conditional or call around other bodies, whose values may be wider."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import Control, closure, kept_with, values
from tfgrads._core.control.state import at_home, will_compile
from tfgrads._core.rules import registry


class Bodies:
    """How to run a function on values, and how a value crosses as tensors. Here each is one."""

    def run(self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]) -> list[Any]:
        raise NotImplementedError

    def tensors(self, place: int, value: Any) -> list[tf.Tensor]:
        """For the output at this place, or a loop's variable. Their last axes are its own."""
        return [value]

    def value(self, place: int, tensors: Sequence[tf.Tensor]) -> Any:
        return tensors[0]

    def steering(self, value: Any) -> tf.Tensor:
        """The tensor of a value that chooses a branch, or ends a loop."""
        return value


def rebuilt(
    control: Control, operands: Sequence[Any], live: Collection[int], bodies: Bodies
) -> Any:
    """The values of the outputs at the places `live`, by place."""
    live = sorted(live)
    with as_lowered(control):
        if control.kind == "While":
            return _loop(control, operands, live, bodies)

        def through(graph: Any) -> list[Any]:
            results = [graph.outputs[i] for i in live]
            return bodies.run(graph, operands[control.skipped :], results)

        def crossing(graph: Any) -> dict[int, list[tf.Tensor]]:
            return {i: bodies.tensors(i, y) for i, y in zip(live, through(graph), strict=True)}

        [graph, *_] = control.graphs
        if control.kind != "Call":
            found = branched(control, bodies.steering(operands[0]), crossing)
        elif control.must_compile and not will_compile():
            found = traced(lambda: crossing(graph), "compiled", True).get_concrete_function()()
        else:
            return dict(zip(live, through(graph), strict=True))
    return {i: bodies.value(i, tensors) for i, tensors in found.items()}


def branched(control: Control, selector: tf.Tensor, through: Callable[[Any], Any]) -> Any:
    """`through(graph)` for the branch that a conditional takes."""
    branches = [apart(lambda graph=graph: through(graph)) for graph in control.graphs]
    if control.kind == "Case":
        return tf.switch_case(selector, branches)
    return tf.cond(tf.cast(selector, tf.bool), *branches)


def as_lowered(control: Control) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if control.is_lowered else _internals.kept_functional()


def looped(
    control: Control,
    holds: Callable[[Any], tf.Tensor],
    step: Callable[[Any], Any],
    start: dict[Any, list[tf.Tensor]],
    like: Callable[[Any], tf.Tensor],
    most: Any,
) -> Any:
    """A loop like this one. The last axes of the variables at a key may vary as `like(key)`'s."""

    def shape(key: Any, x: tf.Tensor) -> tf.TensorShape:
        own = like(key)
        if own.dtype in (tf.resource, tf.variant):
            return x.shape
        if own.shape.rank is None or x.shape.rank is None:
            return own.shape
        return x.shape[: x.shape.rank - own.shape.rank].concatenate(own.shape)

    shapes = {key: [shape(key, x) for x in tensors] for key, tensors in start.items()}

    def shaped(now: Any) -> list[Any]:
        for x, known in zip(tf.nest.flatten(now), tf.nest.flatten(shapes), strict=True):
            x.set_shape(known)
        return [now]

    known = control.most
    [end] = tf.while_loop(
        apart(holds),
        apart(lambda now: shaped(step(now))),
        shaped(start),
        [shapes],
        control.parallel_iterations,
        maximum_iterations=most if known is None else None if known == -1 else known,
    )
    return end


def _loop(control: Control, operands: Sequence[Any], live: list[int], bodies: Bodies) -> Any:
    (condition, body), reach = control.graphs, control.reach(values)
    needed = closure(live, reach.__getitem__)
    carried = [i for i in sorted(needed) if not control.is_invariant(i)]

    def arguments(now: Any) -> list[Any]:
        given = lambda i, x: bodies.value(i, now[i]) if i in now else x if i in needed else None
        return [given(i, x) for i, x in enumerate(operands)]

    def holds(now: Any) -> tf.Tensor:
        return bodies.steering(bodies.run(condition, arguments(now), condition.outputs)[0])

    def step(now: Any) -> Any:
        results = bodies.run(body, arguments(now), [body.outputs[i] for i in carried])
        return {i: bodies.tensors(i, y) for i, y in zip(carried, results, strict=True)}

    end = {i: bodies.tensors(i, operands[i]) for i in carried}
    if carried:
        most = bodies.steering(operands[1]) if control.most is None else None
        end = looped(control, holds, step, end, body.inputs.__getitem__, most)
    return {i: bodies.value(i, end[i]) if i in end else operands[i] for i in live}


def apart(body: Callable[..., Any]) -> Callable[..., Any]:
    """A body that open accumulators leave alone, and in which a custom gradient may open tapes."""

    def run(*arguments: Any) -> Any:
        with _isolated():
            return body(*arguments)

    return run


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    with (
        _internals.resume_recording(),
        _internals.with_accumulators_idle(),
        _internals.capturing_without_tangents(),
    ):
        yield


def traced(compute: Callable[..., Any], name: str, compiles: bool) -> Any:
    def function(*arguments: Any) -> Any:
        with _isolated(), at_home():
            return compute(*arguments)

    function.__name__ = name
    return tf.function(function, autograph=False, jit_compile=compiles or None)


def derived(control: Control, key: Hashable, compute: Callable[..., Any], name: str) -> Any:
    """`compute` as a `tf.function`, which is kept with the op's last function under this key."""
    compiles = control.kind == "Call" and control.must_compile
    kept = kept_with(control.graphs[-1])
    return kept.setdefault(
        (name, key, will_compile(), registry.generation()), traced(compute, name, compiles)
    )
