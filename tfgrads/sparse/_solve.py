"""`solve`, and its arguments."""

from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.structures import is_differentiable, unwrapped
from tfgrads._numerics.systems.sparse import SparseMatrix, require_python
from tfgrads._numerics.systems.superlu import Latest

_SINGULAR = "sparse.solve failed: a is singular, not finite, or too ill-conditioned for float64"


@without_autograph
def solve(a: tf.SparseTensor, b: Any) -> tf.Tensor:
    """The x with `a @ x = b`, by SciPy's sparse LU. It is differentiable in `a.values` and `b`.

    Args:
        a: a square matrix of a float or complex dtype. Its indices may be unordered, and repeated
            ones add up.
        b: a vector, or a matrix with a right side in each column.

    Raises:
        tf.errors.InvalidArgumentError: if `a` is singular or not finite.
        NotImplementedError: under XLA, and in a SavedModel.
    """
    require_python("sparse.solve")
    if not isinstance(a, tf.SparseTensor):
        raise TypeError(f"a must be a tf.SparseTensor, but is a {type(a).__name__}")
    if not is_differentiable(a.values):
        raise TypeError(f"a must have a float or complex dtype, but is {a.dtype.name}")
    b = unwrapped(b)
    if tf.is_tensor(b) and b.dtype != a.dtype:
        raise TypeError(f"b is {b.dtype.name}, but a is {a.dtype.name}")
    b = tf.convert_to_tensor(b, a.dtype)
    if b.shape.rank not in (1, 2):
        raise ValueError(f"b must be a vector or a matrix, but has shape {b.shape}")
    problem = "a must be square, with a row for each of b's"
    if not (
        a.shape.is_compatible_with(b.shape[:1] + b.shape[:1])
        and a.shape[:1].is_compatible_with(a.shape[1:])
    ):
        raise ValueError(f"{problem}, but they have the shapes {a.shape} and {b.shape}")
    with tf.name_scope("sparse_solve"):
        indices = a.indices
        if not (a.shape.is_fully_defined() and b.shape[0] is not None):
            fits = tf.reduce_all(tf.equal(a.dense_shape, tf.shape(b, tf.int64)[0]))
            with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[problem])]):
                indices = tf.ensure_shape(indices, [None, 2])
        matrix = SparseMatrix(indices, tf.convert_to_tensor(a.values), Latest(), _SINGULAR)
        return matrix.solve(b) if b.shape.rank == 2 else matrix.solve(b[:, None])[:, 0]
