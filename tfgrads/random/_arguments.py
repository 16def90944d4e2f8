"""Checking what every sampler is given."""

from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._core.tensors.broadcasting import may_broadcast_to
from tfgrads._core.tensors.precision import in_double
from tfgrads.random._noise import Source


def prepared(
    shape: Any, seed: Any, dtype: tf.DType | None, **parameters: Any
) -> tuple[Source, tf.DType, list[tf.Tensor]]:
    """The random numbers, the samples' dtype, and the parameters in float64."""
    tensors = float_tensors(dtype, **parameters)
    source = _source(shape, seed)
    for name, x in zip(parameters, tensors, strict=True):
        if not may_broadcast_to(x.shape, source.static_shape):
            raise ValueError(
                f"{name} has shape {x.shape}, which does not broadcast to the shape of the "
                f"samples, {source.static_shape}"
            )
    return source, tensors[0].dtype, [in_double(x) for x in tensors]


def _source(shape: Any, seed: Any) -> Source:
    sizes = _integers("shape", shape)
    if sizes.shape.rank not in (1, None):
        raise ValueError(f"shape must be a vector of sizes, but has rank {sizes.shape.rank}")
    known = tf.get_static_value(sizes)
    if known is not None and (known < 0).any():
        raise ValueError(f"shape must not hold negative sizes, but is {known.tolist()}")
    static_shape = tf.zeros(sizes).shape if known is None else tf.TensorShape(known)
    pair = _integers("seed", seed)
    if not pair.shape.is_compatible_with([2]):
        raise ValueError(f"seed must hold two integers, but has shape {pair.shape}")
    return Source(tf.cast(sizes, tf.int64), static_shape, tf.reshape(tf.cast(pair, tf.int64), [2]))


def _integers(name: str, value: Any) -> tf.Tensor:
    if isinstance(value, list | tuple) and not value:
        return tf.zeros([0], tf.int32)
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold integers, but is {value!r:.60}") from error
    if not tensor.dtype.is_integer:
        raise TypeError(f"{name} must hold integers, but is {tensor.dtype.name}")
    return tensor
