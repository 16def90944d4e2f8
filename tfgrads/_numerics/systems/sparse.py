"""Solving with a sparse matrix, in every mode but XLA: dX = A⁻¹ (dB − dA X)."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import kept_with
from tfgrads._core.control.state import will_compile
from tfgrads._core.ops.stack import Stack
from tfgrads._core.ops.stacking import as_columns
from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.primitives.batched import without_gradient
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.sparse import densify
from tfgrads._numerics.systems.superlu import Factors, Latest, Use

MOST_ROUNDING = 0.02  # The condition number times the rounding unit, of a regular matrix.
_LOST = "tf.vectorized_map drops a solve's rule: import tfgrads.register, or use tf.map_fn"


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

    def solved(self, b: tf.Tensor, adjoint: bool = False) -> tf.Tensor:
        """`solve`, without derivatives. Many rows of a transform become columns of one solve."""

        def on_batches(tensors: list[tf.Tensor], is_batched: list[bool]) -> list[tf.Tensor]:
            def solved(given: Sequence[tf.Tensor]) -> tf.Tensor:
                indices, values, b = given
                return dataclasses.replace(self, indices=indices, values=values).solved(b, adjoint)

            *matrix, b = tensors
            if not any(is_batched[:2]):
                return [as_columns(lambda wide: solved([*matrix, wide]), Stack(b, b.shape[1:]))]
            own = lambda k: [x[k] if has else x for x, has in zip(tensors, is_batched, strict=True)]
            rows = tf.range(tf.shape(tensors[is_batched.index(True)])[0])
            each = tf.autograph.experimental.do_not_convert(lambda k: solved(own(k)))
            return [tf.map_fn(each, rows, fn_output_signature=b.dtype)]

        found = self._in_python(_Solve(adjoint, self.if_singular), b)
        return _internals.vectorize_as(found, on_batches)

    def condition(self, size: int) -> tf.Tensor:
        """As `elimination.condition_number`."""
        return self._in_python(_condition, tf.zeros([size, 0], self.values.dtype))

    def _in_python(self, use: Use, b: tf.Tensor) -> tf.Tensor:
        tensors = self.indices, self.values, b
        if tf.executing_eagerly():
            return tf.constant(self.latest.used(use, *map(np.asarray, tensors)))
        # TensorFlow keeps a graph's Python functions for ever, so only the graph holds the factors.
        calls, latest = kept_with(tf.compat.v1.get_default_graph()), weakref.ref(self.latest)
        run = lambda *arrays: (latest() or Latest()).used(use, *arrays)
        specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)

        def call(*tensors: tf.Tensor) -> tf.Tensor:
            found = tf.numpy_function(run, tensors, b.dtype, stateful=False)
            found.set_shape([] if use is _condition else b.shape)
            return without_gradient(found, _LOST)

        if (key := (self.latest, use, specs)) not in calls:
            calls[key] = tf.function(call, autograph=False).get_concrete_function(*specs)
        with _internals.stop_recording():
            return calls[key](*tensors)


@dataclasses.dataclass(frozen=True)
class _Solve:
    adjoint: bool
    if_singular: str

    def __call__(self, factors: Factors, b: np.ndarray) -> np.ndarray:
        if self.if_singular and factors.condition * epsilon(tf.float64) > MOST_ROUNDING:
            raise SingularError(None, None, self.if_singular)
        return factors.solve(b, self.adjoint)


def _condition(factors: Factors, _: np.ndarray) -> float:
    return factors.condition
