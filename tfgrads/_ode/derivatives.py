"""Giving a solve its derivatives, each of which has derivatives in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.custom import attach
from tfgrads._core.structures import dense
from tfgrads._ode.failures import Cause, Outcome, cause_unless, enforce, nan_unless
from tfgrads._ode.replay import Replay

Tensors = Sequence[tf.Tensor]
Pullback = Callable[[Replay, Tensors, Tensors], Tensors]


def solution(
    replay: Replay,
    inputs: Tensors,
    known: Tensors | None = None,
    backward: Pullback | None = None,
) -> list[tf.Tensor]:
    """The replay's outputs, unless they are `known`. `backward` may replace its backward sweep."""
    replay = replay.localized()

    def compute(*inputs: tf.Tensor) -> Tensors:
        return known or _checked(replay, inputs, lambda: _in_graph(replay.forward)(inputs))

    def pullback(inputs: Tensors, upstream: Sequence[Any]) -> Tensors:
        like = lambda: tf.zeros(tf.concat([tf.shape(x) for x in inputs[:2]], 0), inputs[1].dtype)
        upstream = [like() if g is None else tf.convert_to_tensor(g) for g in upstream]
        return _gradients(replay, inputs, upstream, backward)

    return attach(compute, inputs, pullback, lambda x, tangents: _pushed(replay, x, tangents))


def _pushed(replay: Replay, inputs: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
    outputs = solution(replay.tangent(), [*inputs, *map(dense, tangents, inputs)])
    return outputs[len(outputs) // 2 :]


def _gradients(
    replay: Replay, inputs: Tensors, upstream: Tensors, backward: Pullback | None = None
) -> list[tf.Tensor]:
    """Jᵀg, for the Jacobian J at the inputs x and the upstream gradient g."""
    count, replay = len(inputs), replay.localized()
    sweep = backward or _in_graph(Replay.backward)

    def compute(*both: tf.Tensor) -> Tensors:
        x, g = both[:count], both[count:]
        return _checked(replay, x, lambda: sweep(replay, x, g))

    def pushforward(both: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
        # Second derivatives commute, so this is the gradient in x of ⟨dg, y⟩ + ⟨g, J dx⟩.
        x, g, tangents = both[:count], both[count:], list(map(dense, tangents, both))
        dx, dg = tangents[:count], tangents[count:]
        return _gradients(replay.tangent(), [*x, *dx], [*dg, *g])[:count]

    def pullback(both: Tensors, cotangents: Sequence[Any]) -> Tensors:
        in_inputs = pushforward(both, [*cotangents, *[None] * len(upstream)])
        return in_inputs + _pushed(replay, both[:count], cotangents)

    return attach(compute, [*inputs, *upstream], pullback, pushforward)


def _checked(replay: Replay, inputs: Tensors, sweep: Callable[[], Tensors]) -> list[tf.Tensor]:
    """Derivatives call the field again, so its variables must still hold the same values."""
    _, _, _, end, *parameters = inputs[: len(inputs) >> replay.order]
    outcome = Outcome(cause_unless(replay.closure.holds(parameters), Cause.VARIABLE_CHANGED), end)
    with tf.control_dependencies(enforce(outcome, [Cause.VARIABLE_CHANGED], [end])):
        return nan_unless(replay.path.succeeded & outcome.succeeded, sweep())


def _in_graph(sweep: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """The sweeps use `tf.gradients`, which needs a graph."""

    def run(*arguments: Any) -> Tensors:
        if not tf.executing_eagerly():
            return sweep(*arguments)
        return tf.function(lambda: sweep(*arguments), autograph=False).get_concrete_function()()

    return run
