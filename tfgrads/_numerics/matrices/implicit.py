"""The solution of a linear system, differentiated through the system and not through its solver."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.batched import attach_batched

Solver = Callable[[Tensors, Tensors], Tensors]


@dataclasses.dataclass(frozen=True)
class LinearSystem:
    """T(θ) x = b, with solvers that need to be right only at the present θ.

    Attributes:
        solve: from constants and b to x.
        solve_adjoint: from constants and c to y, where T(θ)ᴴ y = c.
        slope: from constants, x and y to the gradient of −Re⟨y, T(θ) x⟩ in θ.

    Every derivative is another solve with the same constants, so all orders are right even where
    the constants, such as a diagonal form, are not smooth in θ.
    """

    solve: Solver
    solve_adjoint: Solver
    slope: Callable[[Tensors, Tensors, Tensors], Sequence[tf.Tensor]]

    @property
    def adjoint(self) -> "LinearSystem":
        return LinearSystem(
            self.solve_adjoint, self.solve, lambda known, y, x: self.slope(known, x, y)
        )

    def solution(self, constants: Tensors, theta: Callable[[], Tensors], b: Tensors) -> Tensors:
        """x. `theta` is called only if something may differentiate it."""
        if tf.executing_eagerly() and not _internals.could_possibly_record():
            return self.solve(constants, b)
        parameters = theta()
        first, second = len(constants), len(constants) + len(parameters)

        def pullback(known: Tensors, upstream: Tensors) -> list[tf.Tensor | None]:
            fixed, x = known[:first], known[-len(upstream) :]
            y = self.adjoint.solution(fixed, lambda: known[first:second], upstream)
            return [*[None] * first, *self.slope(fixed, x, y), *y]

        compute = lambda *inputs: self.solve(inputs[:first], inputs[second:])
        return attach_batched(compute, [*constants, *parameters, *b], pullback, reads_outputs=True)
