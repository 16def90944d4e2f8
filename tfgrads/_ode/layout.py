"""Several tensors, of any float or complex dtypes, as one real vector."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class Layout:
    """Where each of some tensors lies in a vector of `dtype`."""

    def __init__(self, like: Sequence[tf.Tensor], dtype: tf.DType) -> None:
        self.dtype = dtype
        self._specs = [tf.TensorSpec(x.shape, x.dtype) for x in like]
        self._shapes = [
            x.shape.as_list() if x.shape.is_fully_defined() else tf.shape(x) for x in like
        ]
        self._sizes = [size_of(x) * (2 if x.dtype.is_complex else 1) for x in like]

    def join(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        pieces = [
            tf.reshape(_cast(_as_pairs(x) if x.dtype.is_complex else x, self.dtype), [size])
            for x, size in zip(leaves, self._sizes, strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else tf.concat(pieces, 0)

    def split(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        """Undo `join`, for one vector or for a stack of them."""
        pieces = [vectors] if len(self._sizes) == 1 else tf.split(vectors, self._sizes, axis=-1)
        is_stack = vectors.shape.rank == 2
        rows = [size_of(vectors, axis=0)] if is_stack else []
        leaves = []
        for piece, spec, shape in zip(pieces, self._specs, self._shapes, strict=True):
            leaf = _cast(piece, spec.dtype.real_dtype)
            if spec.dtype.is_complex:
                leaf = tf.complex(leaf[..., 0::2], leaf[..., 1::2])
            full = [*rows, *shape] if isinstance(shape, list) else _prepend(rows, shape)
            leaf = tf.reshape(leaf, full)
            leaf.set_shape(vectors.shape[:-1].concatenate(spec.shape))
            leaves.append(leaf)
        return leaves


def size_of(x: tf.Tensor, axis: int | None = None) -> Any:
    """The number of elements, or the length of one axis: an int if it is known now."""
    if axis is None:
        return x.shape.num_elements() if x.shape.is_fully_defined() else tf.size(x)
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def _prepend(rows: list[Any], shape: tf.Tensor) -> tf.Tensor:
    return tf.concat([rows, shape], 0) if rows else shape


def _as_pairs(z: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.math.real(z), tf.math.imag(z)], axis=-1)


def _cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return x if x.dtype == dtype else tf.cast(x, dtype)
