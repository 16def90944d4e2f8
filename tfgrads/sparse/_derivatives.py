"""`jacobian` and `hessian`: a traced function, its pattern, and the passes that fill it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code
from tfgrads._core.rules import registry
from tfgrads._core.rules.setting import setting
from tfgrads._solvers.failures import nan_unless
from tfgrads._transforms.sparsity import constants, search
from tfgrads._transforms.sparsity.compression import Compression
from tfgrads._transforms.sparsity.patterns import Matrix
from tfgrads.sparse._function import VectorFunction, traced
from tfgrads.sparse._given import checked_pattern, if_covered


@calls_user_code
def jacobian(f: Callable[..., Any], like: Any, *, pattern: Any = None) -> "SparseDerivative":
    """A function from a point to the Jacobian of `f` there, as a `tf.SparseTensor`.

    Rows and columns run over the flattened output and input. `f` is traced once, as `tf.function`
    would trace it. The function has the `pattern`, which holds at every point, and the number of
    `passes` that it takes.

    Args:
        like: a real tensor, array, model or `tf.TensorSpec`, or a nested structure of them.
        pattern: a sparse or dense matrix that marks the entries, if they are known. It is checked
            against a random product.
    """
    return SparseDerivative(VectorFunction(f, like, "sparse.jacobian"), pattern)


@calls_user_code
def hessian(f: Callable[..., Any], like: Any, *, pattern: Any = None) -> "SparseDerivative":
    """As `jacobian`, for the second derivatives of a scalar `f`. `pattern` may be a triangle."""
    return SparseDerivative(VectorFunction(f, like, "sparse.hessian", of_gradient=True), pattern)


class _Plan(NamedTuple):
    compression: Compression
    relied: frozenset[int]  # As in `search.Found`.
    values: Callable[..., tf.Tensor]  # Of the point and the operands.


class SparseDerivative:
    """A function from a point to a `tf.SparseTensor`. It plans anew if the rules change."""

    def __init__(self, function: VectorFunction, pattern: Any) -> None:
        self._function = function
        calls_user_code(self)  # AutoGraph looks at the object, and not at its method.
        given = None if pattern is None else checked_pattern(pattern)
        self._plans = functools.lru_cache(maxsize=4)(functools.partial(_plan, function, given))
        self._free = constants.followed(function.captures)
        self._compression = self._planned().compression
        self._is_checked = pattern is None or (
            tf.executing_eagerly() and self._check(function.like)
        )

    @property
    def pattern(self) -> Matrix:
        return self._compression.pattern.copy()

    @property
    def passes(self) -> int:
        return self._compression.passes

    def __call__(self, x: Any) -> tf.SparseTensor:
        vector = self._function.vector(x)
        values = self._values(vector)
        if not self._is_checked:
            [values] = nan_unless(self._check(vector), [values])
        return tf.SparseTensor(self._compression.indices, values, self._compression.pattern.shape)

    def _check(self, vector: tf.Tensor) -> tf.Tensor:
        return if_covered(self._function, self._compression, self._values, vector)

    def _values(self, vector: tf.Tensor) -> tf.Tensor:
        plan = self._planned()
        self._compression = plan.compression
        operands = self._function.operands()
        return plan.values(
            vector, *constants.guarded(operands, self._function.captures, plan.relied)
        )

    def _planned(self) -> _Plan:
        rules = registry.generation(), setting()
        plan = self._plans(self._free, rules)
        if watched := constants.followed(self._function.captures) & plan.relied:
            self._free |= watched
            return self._plans(self._free, rules)
        return plan


def _plan(function: VectorFunction, given: Matrix | None, free: frozenset[int], _: Any) -> _Plan:
    found = function.searched(free) if given is None else search.Found(given)
    pattern = found.pattern
    if not function.shape.is_compatible_with(pattern.shape):
        raise ValueError(f"pattern has shape {pattern.shape}, but must have {function.shape}")
    if function.is_symmetric or (function.of_gradient and given is not None):
        pattern = pattern + pattern.T
    compression = Compression.of(pattern, function.is_symmetric, found.is_transposable)
    values = lambda x, *operands: compression.values(function.trace(x, operands))
    return _Plan(compression, found.relied, traced(values))
