"""Four ways to solve with a residual's Jacobian J, and to tell when it is singular.

Near a multiple root J is small but not 0. That shows in its changing by a fixed share over the
Newton step that remains, however short that is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems import elimination
from tfgrads._numerics.systems.sparse import MOST_ROUNDING, SparseMatrix
from tfgrads._numerics.systems.superlu import Latest
from tfgrads._numerics.systems.vectors import (
    all_finite,
    dot,
    least_units,
    limits,
    max_norm,
    uneven,
    units,
)
from tfgrads._solvers.arguments import is_sparse
from tfgrads._solvers.failures import Cause
from tfgrads._solvers.roots.residual import Residual
from tfgrads._transforms.sparsity.compression import Compression

_MOST_CHANGE, _SLIGHT_CHANGE = 0.25, 1e-4
_NEWTON_RTOL = 1e-3


class Dense:
    """The matrix and its inverse."""

    is_exact = True  # Whether `weighed` solves with the Jacobian.

    def __init__(self, f: Residual, x: tf.Tensor, _: Any = None) -> None:
        self.f, self.x, self._matrix = f, x, f.matrix(x)
        self._inverse = elimination.inverse(self._matrix)
        self._condition = elimination.condition_number(self._matrix, self._inverse)

    def newton_step(self, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """−J⁻¹ residual, and whether there is one."""
        return -self.weighed(residual), self._condition * limits(self.x)[0] <= 1

    def weighed(self, residual: tf.Tensor) -> tf.Tensor:
        """The residual, as nearly in the units of x as is cheap."""
        return dot(self._inverse, residual)

    def weights(self, tolerance: tf.Tensor) -> tf.Tensor:
        """A unit for each entry of a residual that has been weighed."""
        return tolerance

    def reach(self, size: tf.Tensor) -> tf.Tensor:
        """How far each entry of the root moves if those of x are off by these sizes (Skeel)."""
        return finite_part(dot(tf.abs(self._inverse), dot(tf.abs(self._matrix), size)))

    def change(self, moved: tf.Tensor) -> tf.Tensor:
        """The share by which J differs at another point."""
        x = self.x
        unit = units(self.reach(tf.maximum(tf.abs(x), tf.abs(moved))))
        changed = lambda b: self.f.pulled(moved, self._solve_transposed(b)) - b
        # Twice through the change, so that it shows whatever the units are.
        twice = changed(changed(uneven(x) / unit)) * unit
        share = tf.sqrt(max_norm(twice))
        return tf.where(all_finite(twice), share, tf.constant(math.inf, x.dtype))

    def checked_solve(self, b: tf.Tensor, transposed: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """J⁻¹ b or J⁻ᵀ b at a root, and the code of a `Cause`."""
        x = self.x
        is_regular = self._condition * limits(x)[0] <= MOST_ROUNDING
        is_regular &= self.change(x - self.weighed(self.f.left(x))) <= _MOST_CHANGE
        solution = self._solve_transposed(b) if transposed else self.weighed(b)
        return solution, Cause.SINGULAR.unless(is_regular)

    def _solve_transposed(self, b: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(b[:, None] * self._inverse, 0)


class Sparse(Dense):
    """The entries of a pattern, and their LU factors, which those of one `Sparsity` share."""

    def __init__(self, sparsity: "Sparsity", f: Residual, x: tf.Tensor, _: Any = None) -> None:
        compression = sparsity.compression(f)
        self.f, self.x = f, x
        self._matrix = SparseMatrix(compression.indices, f.entries(compression, x), sparsity.latest)
        self._condition = self._matrix.condition(x.shape[0])

    def weighed(self, residual: tf.Tensor) -> tf.Tensor:
        return self._matrix.solved(residual[:, None])[:, 0]

    def reach(self, size: tf.Tensor) -> tf.Tensor:
        """From below, by errors of one sign and of mixed signs."""
        absolute = dataclasses.replace(self._matrix, values=tf.abs(self._matrix.values))
        signs = tf.sign(tf.stack([uneven(size), uneven(size) - 0.5, uneven(size, 0.7548) - 0.5], 1))
        moves = self._matrix.solved(absolute.times(size[:, None]) * signs)
        return tf.maximum(finite_part(tf.reduce_max(tf.abs(moves), 1)), size)

    def _solve_transposed(self, b: tf.Tensor) -> tf.Tensor:
        return self._matrix.solved(b[:, None], adjoint=True)[:, 0]


class Sparsity:
    """What a solve and its derivatives share: the pattern, and the latest factors."""

    def __init__(self) -> None:
        self.latest, self._found = Latest(), list[Compression]()

    def compression(self, f: Residual) -> Compression:
        self._found = self._found or [f.compression()]
        return self._found[0]


class MatrixFree:
    """Products with J, in a Krylov method. The `sizes` of the entries are by default those of x."""

    is_exact = False

    def __init__(self, f: Residual, x: tf.Tensor, sizes: Any = None) -> None:
        self.f, self.x = f, x
        # Only their ratios matter. Around 1, a product with a tiny slope does not underflow.
        size = least_units(x if sizes is None else sizes)
        if sizes is None:  # A root's entry of 0 must not set the scale for the others.
            size = tf.where(
                tf.equal(x, 0), tf.maximum(size * limits(x)[0] ** 2, limits(x)[1]), size
            )
        self._columns = size / tf.sqrt(tf.reduce_max(size)) / tf.sqrt(tf.reduce_min(size))
        self._rows = f.response(x, self._columns)

    def newton_step(self, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        step, left, _ = self._solve(-residual, False, max(_NEWTON_RTOL, self.f.eps))
        return step, left <= 0.1

    def weighed(self, residual: tf.Tensor) -> tf.Tensor:
        return residual

    def weights(self, _: tf.Tensor) -> tf.Tensor:
        return self._rows

    def reach(self, size: tf.Tensor) -> tf.Tensor:
        return size

    def change(self, moved: tf.Tensor | None = None) -> tf.Tensor:
        """The share by which J differs at another point, by default after a Newton step.

        That is up to two power iterations on J⁻¹ (J′ − J). One loop makes all the solves.
        """
        x, columns = self.x, self._columns

        def solved(_: Any, count: Any, b: tf.Tensor, point: tf.Tensor, __: Any) -> Any:
            is_step = tf.equal(count, 0)
            found = self._solve(
                b, False, keep_where(is_step, tf.constant(_NEWTON_RTOL, x.dtype), 0.1)
            )[0]
            share = keep_where(all_finite(found), max_norm(found / columns), math.inf)
            point, v = choose(is_step, (x - found, first), (point, found / share))
            goes_on = is_step | (count < 2) & (share > _SLIGHT_CHANGE) & tf.math.is_finite(share)
            return goes_on, count + 1, shaped_like(gap(point, v), b), shaped_like(point, x), share

        first = columns * (0.5 + uneven(x) / 2)
        gap = lambda point, v: self.f.pushed(point, v) - self.f.pushed(x, v)
        start = (0, self.f.left(x), x) if moved is None else (1, gap(moved, first), moved)
        state = tf.constant(True), integer(start[0]), *start[1:], tf.zeros([], x.dtype)
        return loop(lambda goes_on, *_: goes_on, solved, *state)[-1]

    def checked_solve(self, b: tf.Tensor, transposed: bool) -> tuple[tf.Tensor, tf.Tensor]:
        eps = self.f.eps
        solution, left, gap = self._solve(b, transposed, eps**0.75)
        # If a singular J solves for a gradient, that gradient is right. A tangent would be one of
        # many, so J must prove regular by solving for an arbitrary vector too.
        if not transposed:
            left = tf.maximum(left, self._solve(uneven(b) * self._rows, False, eps**0.4)[1])
        cause = Cause.SINGULAR.unless(self.change() <= _MOST_CHANGE)
        is_solved = (left <= eps**0.4) & ~((gap > eps**0.25) & transposed)
        return solution, Cause.UNSOLVED.unless(is_solved, cause)

    def _solve(self, b: tf.Tensor, transposed: bool, rtol: Any) -> list[tf.Tensor]:
        scales = (1 / self._columns, 1 / self._rows) if transposed else (self._rows, self._columns)
        return self.f.iterated[transposed](self.x, b, tf.convert_to_tensor(rtol, b.dtype), *scales)


class Diagonal:
    """For elementwise equations, each of which succeeds or fails alone."""

    def __init__(self, f: Residual, x: tf.Tensor) -> None:
        self.f, self.x = f, x

    def checked_solve(self, b: tf.Tensor, _: bool) -> tuple[tf.Tensor, tf.Tensor]:
        f, x, ones, weights = self.f, self.x, tf.ones_like(self.x), 1 + uneven(self.x)
        slope = f.pulled(x, ones)
        moved = f.pulled(x - finite_part(f.left(x) / slope), ones)
        is_regular = tf.abs(moved - slope) < _MOST_CHANGE * tf.abs(slope)
        is_mixed = tf.abs(f.pulled(x, weights) / (weights * slope) - 1) > f.eps**0.3
        cause = Cause.SINGULAR.unless(is_regular, Cause.NOT_ELEMENTWISE.unless(~is_mixed))
        return b / slope, cause


Jacobian = Dense | MatrixFree
# Calls a function with the kind of Jacobian that suits a vector.
Choice = Callable[[tf.Tensor, Callable[[Any], Any]], Any]


def chosen(name: str, matrix_free: Any, sparse: Any, x: tf.Tensor, most_dense: int) -> Choice:
    """For the solver with this name, and unknowns like x."""
    if not (matrix_free is None or isinstance(matrix_free, bool)):
        raise TypeError(f"matrix_free must be True, False or None, got {matrix_free!r:.60}")
    if is_sparse(sparse, name, x):
        if matrix_free:
            raise ValueError("sparse and matrix_free must not both be True")
        kind = functools.partial(Sparse, Sparsity())
        return lambda _, use: use(kind)
    most = {None: most_dense, True: 0, False: math.inf}[matrix_free]

    def choose(x: tf.Tensor, use: Callable[[Any], Any]) -> Any:
        size = x.shape[0]
        if size is not None:
            return use(Dense if 0 < size <= most else MatrixFree)
        is_small = (tf.size(x) > 0) & (tf.cast(tf.size(x), tf.float64) <= most)
        return tf.cond(is_small, lambda: use(Dense), lambda: use(MatrixFree))

    return choose
