"""Checking the arguments, and folding a batch into one axis."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._core.tensors.broadcasting import may_broadcast_to
from tfgrads._core.tensors.dimensions import between, dimensions, joined, product, reshape
from tfgrads._numerics.matrices.algebra import size

_DTYPES = (tf.float32, tf.float64, tf.complex64, tf.complex128)


def matrices(a: Any, *, square: bool) -> tf.Tensor:
    """`a` as a tensor. Python numbers become float32, or complex128."""
    try:
        tensor = tf.convert_to_tensor(a)
    except (TypeError, ValueError) as error:
        raise TypeError(f"a must be a tensor of matrices, but is {a!r:.60}") from error
    if tensor.dtype.is_integer and not hasattr(a, "dtype"):
        [tensor] = float_tensors(a=a)
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"a must be float32, float64, complex64 or complex128, but is {tensor.dtype.name}"
        )
    shape, wanted = tensor.shape, f"a must have shape [..., {'n' if square else 'm'}, n]"
    if shape.rank is not None and (
        shape.rank < 2 or (square and not shape[-1:].is_compatible_with(shape[-2:-1]))
    ):
        raise ValueError(f"{wanted}, but has shape {shape}")
    if shape.rank is not None and (not square or shape[-2:].is_fully_defined()):
        return tensor
    sizes = tf.concat([[-1, -2], tf.shape(tensor, tf.int32)], 0)
    fits = tf.equal(sizes[-1], sizes[-2]) if square else sizes[-2] >= 0
    with tf.control_dependencies([tf.Assert(fits, [wanted + ", but has shape", sizes[2:]])]):
        return tf.identity(tensor)


def checked_rcond(rcond: Any, a: tf.Tensor) -> tf.Tensor:
    """A cutoff for each matrix."""
    [rcond] = float_tensors(a.dtype.real_dtype, rcond=rcond)
    known = tf.get_static_value(rcond)
    if known is not None and not (known >= 0).all():
        raise ValueError(f"rcond must not be negative or NaN, but is {known!r:.60}")
    if not may_broadcast_to(rcond.shape, a.shape[:-2]):
        raise ValueError(
            f"rcond must broadcast to the batch shape {a.shape[:-2]}, but has shape {rcond.shape}"
        )
    return tf.stop_gradient(rcond)


def folded(a: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """A as [batch, m, n], and the function that gives a result its batch axes back."""
    batch = between(dimensions(a), None, -2)

    def unfolded(x: tf.Tensor) -> tf.Tensor:
        result = reshape(x, joined(batch, between(dimensions(x), 1, None)))
        result.set_shape(a.shape[:-2].concatenate(x.shape[1:]))
        return result

    return reshape(a, [product(batch), size(a, -2), size(a)]), unfolded
