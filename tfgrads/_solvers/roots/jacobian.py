"""Three ways to solve with a residual's Jacobian J, and to tell when it is singular.

Near a multiple root J is small but not 0. That shows in its changing by a fixed share over the
Newton step that remains, however short that is.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems import elimination
from tfgrads._numerics.systems.vectors import all_finite, dot, limits, max_norm, uneven
from tfgrads._solvers.failures import Cause
from tfgrads._solvers.roots.residual import Residual

_MOST_CHANGE = 0.25
_MOST_ROUNDING = 0.02  # The condition number times the rounding unit.
_NEWTON_RTOL = 1e-3


class Dense:
    """The matrix and its inverse."""

    def __init__(self, f: Residual, x: tf.Tensor) -> None:
        self.f, self.x, matrix = f, x, f.matrix(x)
        self._inverse = elimination.inverse(matrix)
        self._condition = elimination.condition_number(matrix, self._inverse)

    def newton_step(self, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """−J⁻¹ residual, and whether there is one."""
        return -self.weighed(residual), self._condition * limits(self.x)[0] <= 1

    def weighed(self, residual: tf.Tensor) -> tf.Tensor:
        """The residual, as nearly in the units of x as is cheap."""
        return dot(self._inverse, residual)

    def checked_solve(self, b: tf.Tensor, transposed: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """J⁻¹ b or J⁻ᵀ b at a root, and the code of a `Cause`."""
        f, x, inverse = self.f, self.x, self._inverse
        probe = tf.reduce_sum(uneven(x)[:, None] * inverse, 0)
        moved = f.pulled(x - self.weighed(f.value(x)), probe)
        change = tf.reduce_sum((moved - uneven(x))[:, None] * inverse, 0)
        is_regular = self._condition * limits(x)[0] <= _MOST_ROUNDING
        is_regular &= all_finite(change) & (max_norm(change) <= _MOST_CHANGE * max_norm(probe))
        solution = tf.reduce_sum(b[:, None] * inverse, 0) if transposed else dot(inverse, b)
        return solution, Cause.SINGULAR.unless(is_regular)


class MatrixFree:
    """Products with J, in a Krylov method."""

    def __init__(self, f: Residual, x: tf.Tensor) -> None:
        self.f, self.x = f, x

    def newton_step(self, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        step, left = self._solve(-residual, False, max(_NEWTON_RTOL, self.f.eps))
        return step, left <= 0.1

    def weighed(self, residual: tf.Tensor) -> tf.Tensor:
        return residual

    def checked_solve(self, b: tf.Tensor, transposed: bool) -> tuple[tf.Tensor, tf.Tensor]:
        eps = self.f.eps
        solution, left = self._solve(b, transposed, eps**0.75)
        # If a singular J solves for a gradient, that gradient is right. A tangent would be one of
        # many, so J must prove regular by solving for an arbitrary vector too.
        if not transposed:
            left = tf.maximum(left, self._solve(uneven(b), False, eps**0.4)[1])
        return solution, Cause.UNSOLVED.unless(left <= eps**0.4)

    def _solve(self, b: tf.Tensor, transposed: bool, rtol: float) -> list[tf.Tensor]:
        return self.f.iterated[transposed](self.x, b, tf.constant(rtol, b.dtype))


class Diagonal:
    """For elementwise equations, each of which succeeds or fails alone."""

    def __init__(self, f: Residual, x: tf.Tensor) -> None:
        self.f, self.x = f, x

    def checked_solve(self, b: tf.Tensor, _: bool) -> tuple[tf.Tensor, tf.Tensor]:
        f, x, ones, weights = self.f, self.x, tf.ones_like(self.x), 1 + uneven(self.x)
        slope = f.pulled(x, ones)
        moved = f.pulled(x - finite_part(f.value(x) / slope), ones)
        is_regular = tf.abs(moved - slope) < _MOST_CHANGE * tf.abs(slope)
        is_mixed = tf.abs(f.pulled(x, weights) / (weights * slope) - 1) > f.eps**0.3
        cause = Cause.SINGULAR.unless(is_regular, Cause.NOT_ELEMENTWISE.unless(~is_mixed))
        return b / slope, cause


Jacobian = Dense | MatrixFree
# Calls a function with the kind of Jacobian that suits a vector.
Choice = Callable[[tf.Tensor, Callable[[Any], Any]], Any]


def by_size(matrix_free: Any, most_dense: int) -> Choice:
    if not (matrix_free is None or isinstance(matrix_free, bool)):
        raise TypeError(f"matrix_free must be True, False or None, got {matrix_free!r:.60}")
    most = {None: most_dense, True: 0, False: math.inf}[matrix_free]

    def choose(x: tf.Tensor, use: Callable[[Any], Any]) -> Any:
        size = x.shape[0]
        if size is not None:
            return use(Dense if 0 < size <= most else MatrixFree)
        is_small = (tf.size(x) > 0) & (tf.cast(tf.size(x), tf.float64) <= most)
        return tf.cond(is_small, lambda: use(Dense), lambda: use(MatrixFree))

    return choose
