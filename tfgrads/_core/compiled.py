"""Running an elementwise kernel as one XLA computation, without a compilation for every shape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.xla import is_compiling
from tfgrads._internals import host_array, static_shape

# A kernel is compiled once for each of these lengths that it meets.
BUCKETS = (64, 1024, 8192, 65536, 262144)
# A call costs about as much as this many elements.
_CALL_COST = 4096

Kernel = Callable[..., Any]


def compiled(kernel: Kernel) -> Kernel:
    """Wrap `kernel(*vectors)`, which returns a vector or a tuple of them, element by element.

    The wrapper takes tensors that broadcast, and returns tensors of their common shape. The
    kernel is traced once per combination of dtypes, for vectors of one unknown length, and may
    see ones as padding. Call the wrapper where no tape records: in a primitive's `value`.
    """

    @functools.cache
    def traced(*dtypes: tf.DType) -> Kernel:
        function = tf.function(lambda *x: kernel(*x), jit_compile=True, autograph=False)
        return function.get_concrete_function(*(tf.TensorSpec([None], d) for d in dtypes))

    def run(*tensors: tf.Tensor) -> Any:
        shape, size = _common_shape(tensors)
        vectors = [_flatten(x, shape) for x in tensors]
        function = traced(*(x.dtype for x in tensors))
        if tf.executing_eagerly():
            results = _in_chunks(function, vectors, size)
        elif is_compiling():
            results = function(*vectors)
        else:
            results = _padded(function, vectors, size, _graph_length(size))
        known = functools.reduce(tf.broadcast_static_shape, (x.shape for x in tensors))
        return tf.nest.map_structure(lambda y: _unflatten(y, shape, known), results)

    return run


def _common_shape(tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
    """The broadcast shape and its size: Python values if they are known, or else tensors."""
    if all(x.shape.is_fully_defined() for x in tensors):
        shape = tuple(functools.reduce(tf.broadcast_static_shape, (x.shape for x in tensors)))
        return shape, math.prod(shape)
    shapes = (tf.shape(x, tf.int64) for x in tensors)
    shape = functools.reduce(tf.broadcast_dynamic_shape, shapes)
    return shape, tf.reduce_prod(shape)


def _flatten(x: tf.Tensor, shape: Any) -> tf.Tensor:
    if tf.is_tensor(shape) or static_shape(x) != shape:
        x = tf.broadcast_to(x, shape)
    return x if x.shape.rank == 1 else tf.reshape(x, [-1])


def _unflatten(y: tf.Tensor, shape: Any, known: tf.TensorShape) -> tf.Tensor:
    if tf.is_tensor(shape) or static_shape(y) != shape:
        y = tf.reshape(y, shape)
    y.set_shape(known)
    return y


def _in_chunks(function: Kernel, vectors: list[tf.Tensor], size: int) -> Any:
    """Call the function on chunks of the one bucket length that makes for the least work."""
    count, length = min(
        ((max(1, math.ceil(size / n)), n) for n in BUCKETS),
        key=lambda plan: plan[0] * (plan[1] + _CALL_COST),
    )

    def chunked(*vectors: tf.Tensor) -> Any:
        pieces = map(function, *(tf.split(x, count) for x in vectors))
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *pieces)

    return _padded(function if count == 1 else chunked, vectors, size, count * length)


def _graph_length(size: Any) -> Any:
    """A graph makes one call. Past the short buckets, an unknown size at most doubles."""
    short = BUCKETS[:3]
    if not tf.is_tensor(size):
        return next((n for n in short if n >= size), size)
    lengths = [*short, *(short[-1] << k for k in range(1, 28))]
    candidates = tf.constant(lengths, tf.int64)
    return tf.reduce_min(tf.where(candidates >= size, candidates, candidates[-1]))


def _padded(function: Kernel, vectors: list[tf.Tensor], size: Any, length: Any) -> Any:
    if not tf.is_tensor(size) and size == length:
        return function(*vectors)
    start = tf.zeros([1], tf.int64) if tf.is_tensor(size) else [0]
    results = function(*(_with_ones(x, length - size) for x in vectors))
    return tf.nest.map_structure(lambda y: tf.slice(y, start, [size]), results)


def _with_ones(x: tf.Tensor, count: Any) -> tf.Tensor:
    values = host_array(x) if tf.executing_eagerly() else None
    if values is None:
        return tf.concat([x, tf.ones([count], x.dtype)], 0)
    return tf.constant(np.concatenate([values, np.ones(count, values.dtype)]))  # Much quicker.
