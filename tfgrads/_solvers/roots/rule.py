"""The implicit-function rule: F(θ, x) = 0 gives dx = −J⁻¹ ∂F/∂θ dθ, where J = ∂F/∂x.

The linear solve in it is the root of J v − b, so the same rule differentiates it, to any order.
Nothing is kept of the iterations that found x.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.closure import Closure, Function
from tfgrads._calls.structures import dense
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._solvers.failures import Outcome, Reporter, nan_unless, only_by_rule
from tfgrads._solvers.roots import residual
from tfgrads._solvers.roots.jacobian import Choice
from tfgrads._solvers.roots.residual import Map, Residual, partial_map


class Equations(NamedTuple):
    name: str
    closure: Closure
    eps: float
    jacobian: Choice
    grain: float  # As in `Residual`.

    @property
    def reporter(self) -> Reporter:
        return Reporter(f"The derivative of {self.name}", "The solution's magnitude is")

    def localized(self) -> "Equations":
        return self._replace(closure=self.closure.localized())

    def guarded(self, compute: Callable[..., Tensors], *tensors: tf.Tensor) -> Tensors:
        return self.reporter.if_unchanged(self.closure, tensors, lambda: compute(*tensors))


def root(
    equations: Equations, parameters: Tensors, find: Callable[[Residual], tf.Tensor]
) -> tf.Tensor:
    """The vector that `find` gives, with the derivatives of a root of the equations."""
    equations = equations.localized()
    compute = lambda *p: only_by_rule(find(Residual(equations.closure, p, equations.eps)), p)
    return _implicit(equations, residual.value, False, parameters, compute)


def _implicit(
    equations: Equations, equation: Map, transposed: bool, inputs: Tensors, compute: Function
) -> tf.Tensor:
    """A root z of `equation(*inputs, z)`. Its tensors begin with θ and x, and ∂/∂z is J or Jᵀ."""
    point = slice(len(equations.closure.parameter_places) + 1)

    def pullback(known: Tensors, upstream: Sequence[Any]) -> Tensors:
        adjoint = _solved(equations, not transposed, known[point], -dense(upstream[0], known[-1]))
        return _pulled(equations, equation, known, [adjoint])[:-1]

    def pushforward(known: Tensors, tangents: Sequence[Any]) -> Tensors:
        [change] = _pushed(equations, equation, known, [*tangents, None])
        return [_solved(equations, transposed, known[point], -change)]

    return attach(lambda *x: [compute(*x)], inputs, pullback, pushforward, reads_outputs=True)[0]


def _solved(equations: Equations, transposed: bool, point: Tensors, b: tf.Tensor) -> tf.Tensor:
    """J⁻¹ b or J⁻ᵀ b at the point (θ, x)."""
    equations = equations.localized()

    def compute(*tensors: tf.Tensor) -> Tensors:
        *parameters, x, b = tensors
        f = Residual(equations.closure, parameters, equations.eps, equations.grain)
        solve = lambda kind: kind(f, x).checked_solve(b, transposed)
        v, cause = equations.jacobian(x, solve)
        outcome = Outcome(cause, tf.abs(x) if cause.shape.rank else tf.reduce_max(tf.abs(x)))
        found = nan_unless(tf.math.is_finite(x), [v])  # Under XLA, a failed solve left a NaN.
        return equations.reporter.enforce(outcome, found)

    guarded = lambda *tensors: equations.guarded(compute, *tensors)[0]
    equation = partial_map(residual.linear_residual, transposed)
    return _implicit(equations, equation, transposed, [*point, b], guarded)


def _evaluated(equations: Equations, function: Map, inputs: Tensors) -> list[tf.Tensor]:
    """A map's results, whose derivatives reach a variable through its value among the inputs."""
    equations = equations.localized()
    compute = functools.partial(equations.guarded, residual.runnable(function, equations.closure))
    pullback, pushforward = (functools.partial(d, equations, function) for d in (_pulled, _pushed))
    return attach(compute, inputs, pullback, pushforward)


def _pulled(equations: Equations, function: Map, at: Tensors, upstream: Sequence[Any]) -> Tensors:
    used = tuple(i for i, g in enumerate(upstream) if g is not None)
    pullback = partial_map(residual.pullback, function, len(at), used)
    cotangents = [tf.convert_to_tensor(upstream[i]) for i in used]
    return _evaluated(equations, pullback, [*at, *cotangents])


def _pushed(equations: Equations, function: Map, at: Tensors, tangents: Sequence[Any]) -> Tensors:
    pushforward = partial_map(residual.pushforward, function, len(at))
    return _evaluated(equations, pushforward, [*at, *map(dense, tangents, at)])
