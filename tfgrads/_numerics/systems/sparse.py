"""Solving with a sparse matrix, in every mode but XLA: dX = A⁻¹ (dB − dA X)."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import kept_with
from tfgrads._core.control.state import will_compile
from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.primitives.batched import without_gradient
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import epsilon, in_double
from tfgrads._core.tensors.sparse import densify
from tfgrads._numerics.systems.superlu import Factors, Latest

MOST_ROUNDING = 0.02  # The condition number times the rounding unit, of a regular matrix.


class SingularError(tf.errors.InvalidArgumentError, ValueError):
    """A graph passes on only Python's own errors as an invalid argument."""


def require_python(name: str) -> None:
    if will_compile():
        raise NotImplementedError(
            f"{name} calls SciPy's sparse LU, which XLA cannot compile: "
            "call it outside any function with jit_compile=True"
        )
    if _internals.in_save_context():
        raise NotImplementedError(f"{name} calls SciPy's sparse LU, which a SavedModel cannot hold")


@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    """A square matrix. Those that share their `latest` are factorized once for equal values.

    Attributes:
        if_singular: the message of an error. Without one, the solution is then NaN or noise.
    """

    indices: tf.Tensor
    values: tf.Tensor
    latest: Latest
    if_singular: str = ""

    def times(self, x: tf.Tensor, adjoint: bool = False) -> tf.Tensor:
        """For a matrix x, as in `solve`."""
        rows, columns = tf.unstack(self.indices, axis=1)[:: -1 if adjoint else 1]
        values = tf.math.conj(self.values) if adjoint else self.values
        terms = tf.multiply(values[:, None], tf.gather(x, columns))
        return shaped_like(tf.math.unsorted_segment_sum(terms, rows, tf.shape(x)[0]), x)

    def solve(self, b: tf.Tensor, adjoint: bool = False) -> tf.Tensor:
        """A⁻¹ b or A⁻ᴴ b, with derivatives in the values and in the matrix b."""
        indices = localize(self.indices)
        of = lambda values: dataclasses.replace(self, indices=indices, values=values)

        def pullback(known: Tensors, upstream: Tensors) -> Tensors:
            values, _, x = known
            in_b = of(values).solve(densify(upstream[0]), not adjoint)
            left, right = (x, in_b) if adjoint else (in_b, x)
            rows, columns = tf.unstack(indices, axis=1)
            terms = tf.multiply(tf.gather(left, rows), tf.math.conj(tf.gather(right, columns)))
            return [shaped_like(-tf.reduce_sum(terms, 1), values), in_b]

        def pushforward(known: Tensors, tangents: Sequence[Any]) -> Tensors:
            (values, _, x), (in_values, in_b) = known, tangents
            change = tf.zeros_like(x) if in_b is None else densify(in_b)
            if in_values is not None:
                change -= of(densify(in_values)).times(x, adjoint)
            return [of(values).solve(change, adjoint)]

        compute = lambda values, b: [of(values).solved(b, adjoint)]
        return attach(compute, [self.values, b], pullback, pushforward, reads_outputs=True)[0]

    def condition(self, size: int) -> tf.Tensor:
        """As `elimination.condition_number`."""
        found = self._in_python(
            lambda x, _: np.float64(x.condition), tf.zeros([size, 0], tf.float64)
        )
        return tf.cast(tf.reshape(found, []), self.values.dtype)

    def solved(self, b: tf.Tensor, adjoint: bool = False) -> tf.Tensor:
        """`solve`, without derivatives."""
        message = self.if_singular

        def solve(factors: Factors, b: np.ndarray) -> np.ndarray | None:
            is_singular = message and factors.condition * epsilon(tf.float64) > MOST_ROUNDING
            return None if is_singular else factors.solve(b, adjoint)

        return shaped_like(tf.cast(self._in_python(solve, in_double(b)), b.dtype), b)

    def _in_python(self, use: Callable[[Factors, np.ndarray], Any], b: tf.Tensor) -> tf.Tensor:
        # TensorFlow keeps a graph's Python functions for ever, so only the graph holds the factors.
        latest, message = weakref.ref(self.latest), self.if_singular

        def run(indices: np.ndarray, values: np.ndarray, b: np.ndarray) -> np.ndarray:
            matrix = indices, values, len(b)
            found = (latest() or Latest()).used(lambda x: use(x, b), *matrix) if len(b) else b
            if found is None:
                raise SingularError(None, None, message)
            return np.ascontiguousarray(found)

        tensors = self.indices, in_double(self.values), b
        if tf.executing_eagerly():
            return tf.constant(run(*map(np.asarray, tensors)))
        kept_with(tf.compat.v1.get_default_graph())[self.latest] = None
        found = tf.numpy_function(run, tensors, b.dtype, stateful=False)
        lost = "tf.vectorized_map drops a solve's rule: import tfgrads.register, or use tf.map_fn"
        return without_gradient(found, lost)
