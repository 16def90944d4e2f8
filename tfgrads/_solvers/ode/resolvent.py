"""The Jacobian of a stiff step, and solving with W = I − M for a multiple M of it."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._numerics.systems import elimination
from tfgrads._numerics.systems.sparse import SparseMatrix
from tfgrads._numerics.systems.superlu import Latest
from tfgrads._numerics.systems.vectors import dot
from tfgrads._solvers.ode.method import Field
from tfgrads._solvers.ode.rosenbrock import GAMMA
from tfgrads._transforms.matrices import jacobians
from tfgrads._transforms.sparsity.compression import Compression, outside

Solve = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Dense:
    def linearized(self, field: Field, t: tf.Tensor, y: tf.Tensor) -> Tensors:
        """The slope, and its derivatives in the time and in the state."""
        trace = Trace(lambda point: field(*point), (t, y), taped=False)
        in_time, in_state = jacobians(trace, unrolled=True)
        return [trace.output, tf.cast(in_time, y.dtype), in_state]

    def resolve(self, matrix: tf.Tensor, order: int) -> tuple[Solve, tf.Tensor]:
        """The map γ W⁻¹, with derivatives up to this order, and a tensor that stands for W⁻¹.

        That is its Neumann series around the value of M, so that no loop is differentiated.
        """
        size, fixed = dimensions(matrix)[0], tf.stop_gradient(matrix)
        identity = tf.eye(size, dtype=matrix.dtype)
        result = inverse = elimination.inverse(identity - fixed)
        for _ in range(order):
            result = inverse + inverse @ (matrix - fixed) @ result
        solver = GAMMA * result
        return lambda b: dot(solver, b), result

    def after(self, rows: tf.Tensor, resolvent: tf.Tensor) -> tf.Tensor:
        """These rows times W⁻¹."""
        return tf.matmul(rows, resolvent)


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A matrix is the vector of its entries, and those of W stand for W⁻¹."""

    compression: Compression
    latest: Latest = dataclasses.field(default_factory=Latest, compare=False)

    def linearized(self, field: Field, t: tf.Tensor, y: tf.Tensor) -> Tensors:
        trace = Trace(lambda y: field(t, y), y, taped=False)
        return [*in_time(field, t, y), self.compression.values(trace, unrolled=True)]

    def resolve(self, matrix: tf.Tensor, _: int) -> tuple[Solve, tf.Tensor]:
        values = tf.concat([-matrix, tf.ones(self.compression.pattern.shape[:1], matrix.dtype)], 0)
        return lambda b: GAMMA * self._matrix(values).solve(b[:, None])[:, 0], values

    def after(self, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.transpose(self._matrix(values).solved(tf.transpose(rows), adjoint=True))

    def _matrix(self, values: tf.Tensor) -> SparseMatrix:
        return SparseMatrix(self._indices, values, self.latest)

    @functools.cached_property
    def _indices(self) -> tf.Tensor:
        """The identity's follow the pattern's."""
        diagonal = np.arange(self.compression.pattern.shape[0]).repeat(2).reshape(-1, 2)
        return outside(np.concatenate([self.compression.coordinates, diagonal], dtype=np.int64))


def in_time(field: Field, t: tf.Tensor, y: tf.Tensor) -> Tensors:
    """The slope, and its derivative in the time."""
    trace = Trace(lambda t: field(t, y), t, taped=False)
    return [trace.output, *trace.pushforward([tf.ones_like(t)])]
