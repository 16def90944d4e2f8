"""Several tensors, of any float or complex dtypes, as one real vector."""

from collections.abc import Sequence

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, joined, product, reshape


class Layout:
    """Where each of some tensors lies in a vector of `dtype`."""

    def __init__(self, like: Sequence[tf.Tensor], dtype: tf.DType | None = None) -> None:
        self.dtype = dtype or finest(like)
        self._specs = [tf.TensorSpec(x.shape, x.dtype) for x in like]
        self._shapes = [dimensions(x) for x in like]
        self._sizes = [
            2 * product(shape) if x.dtype.is_complex else product(shape)
            for x, shape in zip(like, self._shapes, strict=True)
        ]

    def join(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        pieces = [
            reshape(tf.cast(_as_pairs(x) if x.dtype.is_complex else x, self.dtype), [size])
            for x, size in zip(leaves, self._sizes, strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else tf.concat(pieces, 0)

    def split(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        """Undo `join`, for one vector or for a stack of them."""
        pieces = [vectors] if len(self._sizes) == 1 else tf.split(vectors, self._sizes, axis=-1)
        rows = dimensions(vectors)[:1] if vectors.shape.rank == 2 else []
        leaves = []
        for piece, spec, shape in zip(pieces, self._specs, self._shapes, strict=True):
            leaf = tf.cast(piece, spec.dtype.real_dtype)
            if spec.dtype.is_complex:
                leaf = tf.complex(leaf[..., 0::2], leaf[..., 1::2])
            leaf = reshape(leaf, joined(rows, shape))
            leaf.set_shape(vectors.shape[:-1].concatenate(spec.shape))
            leaves.append(leaf)
        return leaves


def finest(leaves: Sequence[tf.Tensor]) -> tf.DType:
    """The real dtype that holds all of these exactly."""
    dtypes = {x.dtype.real_dtype for x in leaves}
    return dtypes.pop() if len(dtypes) == 1 else tf.float64 if tf.float64 in dtypes else tf.float32


def _as_pairs(z: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.math.real(z), tf.math.imag(z)], axis=-1)
