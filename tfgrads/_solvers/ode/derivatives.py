"""Giving a solve its derivatives, each of which has derivatives in turn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.closure import Closure, captured
from tfgrads._calls.structures import dense
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._solvers.failures import Cause, nan_unless, only_by_rule
from tfgrads._solvers.ode import forward
from tfgrads._solvers.ode.backward import BackwardSweep
from tfgrads._solvers.ode.forward import Path
from tfgrads._solvers.ode.system import REPORTER, Inputs, System

Pullback = Callable[[System, Path, Inputs, tf.Tensor], Tensors]

_IN_GRADIENT = REPORTER._replace(stage="The gradient of odeint")


class Integration:
    """A traced system as a function of its flat inputs, with the path of its solve if it is known.

    Eagerly, each sweep is traced once however many derivatives are taken. A `backward`
    takes the sweep's place, in first derivatives only.
    """

    def __init__(
        self, system: System, path: Path | None = None, backward: Pullback | None = None
    ) -> None:
        assert isinstance(system.equation, Closure)
        self.system, self.closure, self.path = system, system.equation, path
        self._backward = backward
        self._inputs = functools.partial(Inputs.from_flat, order=system.order)
        self._solve, self._sweep = system.in_graph(forward.solve), system.in_graph(_swept)

    @functools.cached_property
    def tangent(self) -> "Integration":
        return Integration(dataclasses.replace(self.system, order=self.system.order + 1))

    def localized(self) -> "Integration":
        if tf.executing_eagerly():
            return self
        system = dataclasses.replace(self.system, equation=self.closure.localized())
        return Integration(system, self.path and Path(*captured(self.path)), self._backward)

    def states(self, x: Tensors) -> Tensors:
        states, path = self._solve(self._inputs(x))
        return path.enforce(self.system, states)

    def gradients(self, x: Tensors, g: Tensors) -> Tensors:
        path = self.path or self._solve(self._inputs(x))[1]
        if self._backward:
            found = self._backward(self.system, path, self._inputs(x), *g)
        else:
            found, outcome = self._sweep(path, self._inputs(x), list(g))
            found = _IN_GRADIENT.enforce(outcome, [Cause.TOO_MANY_STEPS], found)
        if self.path:  # Any error was raised with the solve.
            return nan_unless(path.outcome.succeeded, found)
        return path.enforce(self.system, list(found))


def _swept(system: System, path: Path, inputs: Inputs, upstream: list[tf.Tensor]) -> Any:
    return BackwardSweep(system, path, inputs, upstream).run()


def solution(integration: Integration, inputs: Tensors, known: Tensors = ()) -> list[tf.Tensor]:
    """The lanes of the states, unless they are `known`."""
    integration = integration.localized()

    def compute(*x: tf.Tensor) -> Tensors:
        if known:
            return [only_by_rule(known[0], x)]
        return REPORTER.if_unchanged(integration.closure, x[3:], lambda: integration.states(x))

    def pullback(x: Tensors, upstream: Sequence[Any]) -> Tensors:
        like = lambda: tf.zeros(tf.concat([tf.shape(x[0]), tf.shape(x[1])], 0), x[1].dtype)
        upstream = [like() if g is None else tf.convert_to_tensor(g) for g in upstream]
        return _gradients(integration, x, upstream)

    return attach(compute, inputs, pullback, functools.partial(_pushed, integration))


def _pushed(integration: Integration, inputs: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
    outputs = solution(integration.tangent, [*inputs, *map(dense, tangents, inputs)])
    return outputs[len(outputs) // 2 :]


def _gradients(integration: Integration, inputs: Tensors, upstream: Tensors) -> list[tf.Tensor]:
    """Jᵀg, for the Jacobian J at the inputs x and the upstream gradient g."""
    count, integration = len(inputs), integration.localized()

    def compute(*both: tf.Tensor) -> Tensors:
        x, g = both[:count], both[count:]
        gradients = lambda: integration.gradients(x, g)
        return REPORTER.if_unchanged(integration.closure, x[3:], gradients)

    def pushforward(both: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
        # Second derivatives commute, so this is the gradient in x of ⟨dg, y⟩ + ⟨g, J dx⟩.
        x, g, tangents = both[:count], both[count:], list(map(dense, tangents, both))
        dx, dg = tangents[:count], tangents[count:]
        return _gradients(integration.tangent, [*x, *dx], [*dg, *g])[:count]

    def pullback(both: Tensors, cotangents: Sequence[Any]) -> Tensors:
        in_inputs = pushforward(both, [*cotangents, *[None] * len(upstream)])
        return in_inputs + _pushed(integration, both[:count], cotangents)

    return attach(compute, [*inputs, *upstream], pullback, pushforward)
