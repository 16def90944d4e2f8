"""Running an elementwise kernel as one XLA computation, without a compilation for every shape."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.placement import is_compiling

# Short vectors are padded to one of these lengths. Longer ones are cut into at most `_MOST_CALLS`
# pieces, of the last length times a power of `_GROWTH`. XLA compiles once for each length.
BUCKETS = (64, 1024, 8192)
_MOST_CALLS = 32
_GROWTH = 16

Kernel = Callable[..., Any]
# The kernel's results for its arguments, which it takes in so many pieces of equal length.
_Call = Callable[[Sequence[tf.Tensor], int], Sequence[tf.Tensor]]

_uses_xla = True


def set_compiling(uses_xla: bool) -> None:
    """With False, kernels run as plain ops."""
    global _uses_xla
    _uses_xla = uses_xla


def compiled(kernel: Kernel, *, xla: bool = True, broadcasts: bool = False) -> Kernel:
    """Wrap `kernel(*vectors)`, which returns a vector or a tuple of them, element by element.

    The wrapper takes tensors that broadcast, and returns tensors of their common shape. The
    kernel is traced once per combination of dtypes, for vectors of one unknown length, and may
    see ones as padding. Call the wrapper where no tape records: in a primitive's `value`.

    Args:
        xla: False only traces the kernel, which is for one with an op that XLA lacks.
        broadcasts: whether the kernel takes a single number beside long vectors, as a vector of
            length 1. What depends on that number alone is then computed once.
    """

    def concrete(function: Kernel, uses_xla: bool, specs: Iterable[tf.TensorSpec]) -> Any:
        traced = tf.function(lambda *x: function(*x), jit_compile=uses_xla, autograph=False)
        return traced.get_concrete_function(*specs)

    def in_graph(function: Any) -> _Call:
        """A batch of these calls is one call for all its elements."""

        def call(*vectors: tf.Tensor) -> list[tf.Tensor]:
            results = tf.nest.flatten(function(*vectors))
            _internals.vectorize_as(results[0], lambda batches, _: tf.nest.flatten(run(*batches)))
            return results

        def in_pieces(vectors: Sequence[tf.Tensor], count: int) -> list[tf.Tensor]:
            if count == 1:
                return call(*vectors)
            pieces = ([x] * count if x.shape[0] == 1 else tf.split(x, count) for x in vectors)
            return [tf.concat(parts, 0) for parts in zip(*map(call, *pieces), strict=True)]

        return in_pieces

    def eagerly(function: Any, dtypes: Sequence[tf.DType]) -> _Call:
        """A graph runs the pieces on several cores."""

        @functools.cache
        def together(count: int, *lengths: int | None) -> Callable[..., list[tf.Tensor]]:
            specs = (tf.TensorSpec([n], dtype) for n, dtype in zip(lengths, dtypes, strict=True))
            return _internals.eager_caller(
                concrete(lambda *x: in_graph(function)(x, count), False, specs)
            )

        def call(vectors: Sequence[tf.Tensor], count: int) -> list[tf.Tensor]:
            if count == 1:
                return whole(list(vectors))
            return together(count, *(1 if len(x) == 1 else None for x in vectors))(list(vectors))

        whole = _internals.eager_caller(function)
        return call

    @functools.cache
    def traced(uses_xla: bool, *dtypes: tf.DType) -> tuple[Any, _Call]:
        function = concrete(kernel, uses_xla, map(_vector, dtypes))
        return function, eagerly(function, dtypes)

    @functools.cache
    def self_padding(*dtypes: tf.DType) -> Any:
        """pfor replaces this whole call, so that a batch is padded once, not every example."""
        call = in_graph(traced(True, *dtypes)[0])
        return concrete(lambda *x: _on_tensors(call, x, pads=True), False, map(_vector, dtypes))

    @_internals.unchecked()
    def run(*tensors: tf.Tensor) -> Any:
        uses_xla, dtypes = xla and _uses_xla, [x.dtype for x in tensors]
        function, call = traced(uses_xla, *dtypes)
        if tf.executing_eagerly():
            arrays = _short_arrays(tensors)
            results = (
                _on_tensors(call, tensors, uses_xla, broadcasts)
                if arrays is None
                else _on_arrays(call, arrays)
            )
        elif not uses_xla or is_compiling():
            results = _on_tensors(in_graph(function), tensors, False, broadcasts)
        elif _internals.is_being_vectorized():
            results = _on_tensors(in_graph(self_padding(*dtypes)), tensors, pads=False)
        else:
            results = _on_tensors(in_graph(function), tensors, True, broadcasts)
        is_single = tf.is_tensor(function.structured_outputs)
        return results[0] if is_single else type(function.structured_outputs)(results)

    return run


def _vector(dtype: tf.DType) -> tf.TensorSpec:
    return tf.TensorSpec([None], dtype)


def _piece_length(size: int) -> int:
    length = next((n for n in BUCKETS if n >= size), BUCKETS[-1])
    while size > length * _MOST_CALLS:
        length *= _GROWTH
    return length


def _short_arrays(tensors: Sequence[tf.Tensor]) -> list[np.ndarray] | None:
    """The tensors' values, if they are in host memory and broadcast to fit a bucket."""
    arrays = [_internals.host_array(x) for x in tensors]
    if any(x is None for x in arrays) or np.broadcast(*arrays).size > BUCKETS[-1]:
        return None
    return arrays


def _on_arrays(call: _Call, arrays: Sequence[np.ndarray]) -> list[tf.Tensor]:
    """NumPy broadcasts, pads and cuts in less time than one eager op takes."""
    common = np.broadcast(*arrays)

    def padded(x: np.ndarray) -> tf.Tensor:
        vector = np.ones(_piece_length(common.size), x.dtype)
        vector[: common.size].reshape(common.shape)[...] = x
        return _internals.eager_tensor(vector)

    results = call([padded(x) for x in arrays], 1)
    return [
        _internals.eager_tensor(y.numpy()[: common.size].reshape(common.shape)) for y in results
    ]


def _on_tensors(
    call: _Call, tensors: Sequence[tf.Tensor], pads: bool, broadcasts: bool = False
) -> list[tf.Tensor]:
    known = functools.reduce(tf.broadcast_static_shape, (x.shape for x in tensors))
    if all(x.shape.is_fully_defined() for x in tensors):
        shape, size = tuple(known), known.num_elements()
    else:
        shapes = (tf.shape(x, tf.int64) for x in tensors)
        shape = functools.reduce(tf.broadcast_dynamic_shape, shapes)
        size = tf.reduce_prod(shape)
    if broadcasts and (isinstance(size, tf.Tensor) or size > BUCKETS[1]):
        call, tensors = _with_numbers_given(call, tensors)
    vectors = [_flatten(x, shape) for x in tensors]
    if not pads:
        results = call(vectors, 1)
    elif isinstance(size, tf.Tensor):
        results = _padded(call, vectors, size, _next_length(size), 1)
    else:
        length = _piece_length(size)
        count = max(1, math.ceil(size / length))
        results = _padded(call, vectors, size, length * count, count)
    return [_unflatten(y, shape, known) for y in results]


def _with_numbers_given(call: _Call, tensors: Sequence[tf.Tensor]) -> tuple[_Call, list[tf.Tensor]]:
    """The call as a function of the tensors that may have several elements, and those."""
    numbers = {i: tf.reshape(x, [1]) for i, x in enumerate(tensors) if x.shape.num_elements() == 1}

    def filled(vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(vectors)
        return [numbers[i] if i in numbers else next(remaining) for i in range(len(tensors))]

    with_numbers = lambda vectors, count: call(filled(vectors), count)
    return with_numbers, [x for i, x in enumerate(tensors) if i not in numbers]


def _flatten(x: tf.Tensor, shape: Any) -> tf.Tensor:
    if isinstance(shape, tf.Tensor) or _internals.static_shape(x) != shape:
        x = tf.broadcast_to(x, shape)
    return x if x.shape.rank == 1 else tf.reshape(x, [-1])


def _unflatten(y: tf.Tensor, shape: Any, known: tf.TensorShape) -> tf.Tensor:
    if isinstance(shape, tf.Tensor) or _internals.static_shape(y) != shape:
        y = tf.reshape(y, shape)
    y.set_shape(known)
    return y


def _next_length(size: tf.Tensor) -> tf.Tensor:
    """For an unknown size a graph makes one call. Past the buckets, the size at most doubles."""
    lengths = np.array([*BUCKETS, *(BUCKETS[-1] << k for k in range(1, 28))], np.int64)
    return tf.reduce_min(tf.where(tf.less(lengths, size), lengths[-1], lengths))


def _padded(
    call: _Call, vectors: Sequence[tf.Tensor], size: Any, length: Any, count: int
) -> Sequence[tf.Tensor]:
    if not isinstance(size, tf.Tensor) and size == length:
        return call(vectors, count)
    start = tf.zeros([1], tf.int64) if isinstance(size, tf.Tensor) else [0]
    padded = [tf.concat([x, tf.ones([length - size], x.dtype)], 0) for x in vectors]
    return [tf.slice(y, start, [size]) for y in call(padded, count)]
