"""The implicit-function rule: F(θ, x) = 0 gives dx = −J⁻¹ ∂F/∂θ dθ, where J = ∂F/∂x.

The linear solve in it is the root of J v − b, so the same rule differentiates it, to any order.
Nothing is kept of the iterations that found x.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._calls.structures import dense
from tfgrads._core.primitives.attach import attach
from tfgrads._solvers.failures import Cause, Outcome, Reporter, nan_unless, only_by_rule
from tfgrads._solvers.roots import residual
from tfgrads._solvers.roots.jacobian import Choice
from tfgrads._solvers.roots.residual import Map, Residual, Tensors, pullback_of, pushforward_of


@dataclasses.dataclass(frozen=True)
class Equations:
    name: str
    closure: Closure
    eps: float
    jacobian: Choice

    @property
    def reporter(self) -> Reporter:
        return Reporter(f"The derivative of {self.name}", "The solution's magnitude is")

    def localized(self) -> "Equations":
        return dataclasses.replace(self, closure=self.closure.localized())

    def residual(self, parameters: Tensors) -> Residual:
        return Residual(self.closure, parameters, self.eps)


def root(
    equations: Equations, parameters: Tensors, find: Callable[[Residual], tf.Tensor]
) -> tf.Tensor:
    """The vector that `find` gives, with the derivatives of a root of the problem's residual."""
    equations = equations.localized()
    compute = lambda *p: only_by_rule(find(equations.residual(p)), p)
    return _implicit(equations, residual.value, False, parameters, compute)


def _implicit(
    equations: Equations,
    equation: Map,
    transposed: bool,
    inputs: Tensors,
    compute: Callable[..., tf.Tensor],
) -> tf.Tensor:
    """A root z of `equation(*inputs, z)`. Its tensors begin with θ and x, and ∂/∂z is J or Jᵀ."""
    count, point = len(inputs) + 1, slice(len(equations.closure.parameter_places) + 1)

    def pullback(known: Tensors, upstream: Sequence[Any]) -> Tensors:
        adjoint = _solved(equations, not transposed, known[point], -dense(upstream[0], known[-1]))
        return _evaluated(equations, pullback_of(equation, count, (0,)), [*known, adjoint])[:-1]

    def pushforward(known: Tensors, tangents: Sequence[Any]) -> Tensors:
        tangents = list(map(dense, [*tangents, None], known))
        [change] = _evaluated(equations, pushforward_of(equation, count), [*known, *tangents])
        return [_solved(equations, transposed, known[point], -change)]

    return attach(lambda *x: [compute(*x)], inputs, pullback, pushforward, reads_outputs=True)[0]


def _solved(equations: Equations, transposed: bool, point: Tensors, b: tf.Tensor) -> tf.Tensor:
    """J⁻¹ b or J⁻ᵀ b at the point (θ, x)."""
    equations = equations.localized()

    def compute(*tensors: tf.Tensor) -> Tensors:
        *parameters, x, b = tensors
        f = equations.residual(parameters)
        solve = lambda kind: kind(f, x).checked_solve(b, transposed)
        v, cause = equations.jacobian(x, solve)
        causes = Cause.SINGULAR, Cause.UNSOLVED, Cause.NOT_ELEMENTWISE
        outcome = Outcome(cause, tf.abs(x) if cause.shape.rank else tf.reduce_max(tf.abs(x)))
        found = nan_unless(tf.math.is_finite(x), [v])  # Under XLA, a failed solve left a NaN.
        return equations.reporter.enforce(outcome, causes, found)

    def guarded(*tensors: tf.Tensor) -> tf.Tensor:
        return equations.reporter.if_unchanged(
            equations.closure, tensors, lambda: compute(*tensors)
        )[0]

    equation = residual.oriented(residual.linear_residual, transposed)
    return _implicit(equations, equation, transposed, [*point, b], guarded)


def _evaluated(equations: Equations, function: Map, inputs: Tensors) -> list[tf.Tensor]:
    """A map's results, whose derivatives reach a variable through its value among the inputs."""
    equations, count = equations.localized(), len(inputs)
    run = residual.runnable(function, equations.closure)

    def compute(*tensors: tf.Tensor) -> Tensors:
        return equations.reporter.if_unchanged(equations.closure, tensors, lambda: run(*tensors))

    def pullback(known: Tensors, upstream: Sequence[Any]) -> Tensors:
        used = tuple(i for i, g in enumerate(upstream) if g is not None)
        cotangents = [tf.convert_to_tensor(upstream[i]) for i in used]
        return _evaluated(equations, pullback_of(function, count, used), [*known, *cotangents])

    def pushforward(known: Tensors, tangents: Sequence[Any]) -> Tensors:
        tangents = list(map(dense, tangents, known))
        return _evaluated(equations, pushforward_of(function, count), [*known, *tangents])

    return attach(compute, inputs, pullback, pushforward)
