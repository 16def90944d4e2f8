"""A pattern that the user gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import sparse

from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import max_norm
from tfgrads._transforms.sparsity import patterns
from tfgrads._transforms.sparsity.compression import Compression, outside
from tfgrads.sparse._function import VectorFunction, traced

_MISSING = "pattern lacks an entry that is not 0, as a random product shows, in the column"


def checked_pattern(pattern: Any) -> patterns.Matrix:
    """Of a sparse matrix, every stored entry counts. Of a dense one, those that are not 0."""
    if isinstance(pattern, tf.SparseTensor):
        indices, shape = map(tf.get_static_value, (pattern.indices, pattern.dense_shape))
        if indices is not None and shape is not None and len(shape) == 2:
            return patterns.entries(indices[:, 0], indices[:, 1], tuple(shape))
    elif sparse.issparse(pattern) and pattern.ndim == 2:
        stored = pattern.tocoo()
        return patterns.entries(stored.row, stored.col, stored.shape)
    else:
        dense = np.asarray(tf.get_static_value(pattern) if tf.is_tensor(pattern) else pattern)
        if dense.ndim == 2 and dense.dtype.kind in "biuf":
            return patterns.Matrix(dense != 0)
    raise TypeError(
        f"pattern must be a sparse or dense matrix that is known when tracing, got {pattern!r:.60}"
    )


def if_covered(
    function: VectorFunction,
    compression: Compression,
    values: Callable[[tf.Tensor], tf.Tensor],
    x: tf.Tensor,
) -> tf.Tensor:
    """True if a random product agrees with the matrix. Otherwise it raises, unless under XLA.

    It looks beside x, where no entry vanishes by chance, and at x, where f is surely defined.
    """
    noise = np.random.default_rng(0).uniform
    height, width = compression.pattern.shape
    rows, columns = tf.unstack(compression.indices, axis=1)
    eps = epsilon(function.coarsest)
    pulled = traced(lambda x, g, *operands: function.trace(x, operands).pullback([g])[0])

    def is_wrong(x: tf.Tensor) -> tf.Tensor:
        found = values(x)
        weights = tf.cast(outside(noise(1, 2, height)), found.dtype)
        exact = tf.cast(pulled(x, weights, *function.operands()), tf.float64)
        terms = tf.cast(found * tf.gather(weights, rows), tf.float64)
        total, size = (
            tf.math.unsorted_segment_sum(t, columns, width) for t in (terms, tf.abs(terms))
        )
        return tf.abs(total - exact) > eps**0.5 * size + 16 * eps * max_norm(finite_part(size))

    x = tf.stop_gradient(x)
    moves = tf.cast(outside(noise(0.05, 0.5, width)), x.dtype)
    wrong = is_wrong(x) | is_wrong(x + moves * tf.where(tf.equal(x, 0), tf.ones_like(x), -x))
    is_covered, first = ~tf.reduce_any(wrong), lambda: tf.argmax(tf.cast(wrong, tf.int32))
    if tf.executing_eagerly() and not is_covered:
        raise ValueError(f"{_MISSING} {first()}")
    if not (tf.executing_eagerly() or is_compiling()):
        tf.raw_ops.Assert(condition=is_covered, data=[_MISSING, first()])
    return is_covered
