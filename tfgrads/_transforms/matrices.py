"""Hessians and Jacobian diagonals, from a backward pass for each row.

`tape.jacobian` would vectorize the passes, but the derivative of vectorized code ignores custom
gradients, so its results would not nest.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.callbacks import calls_user_code, with_autograph
from tfgrads._core.recording import Recording
from tfgrads._core.structures import as_point, dense, is_differentiable, matching, packed, paths
from tfgrads._transforms.products import recorded_gradient

_MOST_ROWS_UNROLLED = 8


@calls_user_code
def hessian(f: Callable[..., Any], x: Any) -> Any:
    """The second derivatives of a scalar `f`, with shape `x.shape + x.shape`.

    For a nested `x`, `hessian(f, x)[a][b]` is the block of shape `x[a].shape + x[b].shape`.
    """
    x = _as_real_point(x)
    recording = recorded_gradient(f, x, persistent=True)
    inputs = recording.inputs

    def blocks(index: int, leaf: tf.Tensor) -> Any:
        def row(k: Any) -> list[tf.Tensor]:
            unit = tf.reshape(tf.one_hot(k, _size(leaf), dtype=leaf.dtype), tf.shape(leaf))
            return list(map(dense, _pull_one(recording, index, unit), inputs))

        rows = _stacked(row, _size(leaf), inputs)
        return packed(x, [_reshaped(r, leaf, other) for r, other in zip(rows, inputs, strict=True)])

    return packed(x, [blocks(index, leaf) for index, leaf in enumerate(inputs)])


@calls_user_code
def diag_jacobian(f: Callable[[Any], Any], x: Any, batch_dims: int = 0) -> Any:
    """The derivative of each element of `f(x)` in the same element of `x`, shaped like `x`.

    It takes a backward pass for each element. The first `batch_dims` axes share their passes,
    so they must index examples that do not affect one another.
    """
    x = _as_real_point(x)
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise ValueError(f"batch_dims must be a non-negative integer, got {batch_dims!r}")
    for name, leaf in zip(paths(x, "x"), tf.nest.flatten(x), strict=True):
        if leaf.shape.rank is not None and batch_dims > leaf.shape.rank:
            raise ValueError(f"batch_dims is {batch_dims}, but {name} has shape {leaf.shape}")
    call = with_autograph(f)
    recording = Recording(lambda x: matching(call(x), x, "f(x)", "x"), x, persistent=True)

    def diagonal(index: int, leaf: tf.Tensor) -> tf.Tensor:
        shape, size = tf.shape(leaf), _size(leaf, batch_dims)
        table = [_size(leaf, 0, batch_dims), size]

        def entries(k: Any) -> list[tf.Tensor]:
            unit = tf.reshape(tf.one_hot(k, size, dtype=leaf.dtype), shape[batch_dims:])
            pulled = _pull_one(recording, index, tf.broadcast_to(unit, shape))[index]
            return [tf.gather(tf.reshape(dense(pulled, leaf), table), k, axis=1)]

        [columns] = _stacked(entries, size, [tf.zeros(table[:1], leaf.dtype)])
        return _reshaped(tf.transpose(columns), leaf)

    return packed(x, [diagonal(index, leaf) for index, leaf in enumerate(recording.inputs)])


def _as_real_point(x: Any) -> Any:
    x = as_point(x, "x")
    for name, leaf in zip(paths(x, "x"), tf.nest.flatten(x), strict=True):
        if not is_differentiable(leaf) or leaf.dtype.is_complex:
            found = leaf.dtype.name if tf.is_tensor(leaf) else repr(leaf)
            raise TypeError(f"{name} must have a real float dtype, but is {found}")
    return x


def _pull_one(recording: Recording, index: int, cotangent: tf.Tensor) -> list[Any]:
    return recording.pull(
        [cotangent if i == index else None for i in range(len(recording.outputs))]
    )


def _stacked(
    row: Callable[[Any], list[tf.Tensor]], count: Any, like: list[tf.Tensor]
) -> list[tf.Tensor]:
    """`row(k)` for each k below `count`, stacked. Each row is shaped like `like`."""
    if not isinstance(count, int) or (count > _MOST_ROWS_UNROLLED and not tf.executing_eagerly()):
        arrays = [tf.TensorArray(x.dtype, count, element_shape=x.shape) for x in like]

        def step(k: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
            return k + 1, [a.write(k, entry) for a, entry in zip(arrays, row(k), strict=True)]

        _, arrays = tf.while_loop(
            lambda k, _: k < count, step, (0, arrays), maximum_iterations=count
        )
        return [array.stack() for array in arrays]
    if count == 0:
        return [tf.zeros_like(x)[tf.newaxis][:0] for x in like]
    return [tf.stack(column) for column in zip(*map(row, range(count)), strict=True)]


def _size(x: tf.Tensor, start: int = 0, stop: int | None = None) -> Any:
    """The product of these axes' sizes, as an int if it is known now."""
    known = None if x.shape.rank is None else x.shape[start:stop].num_elements()
    return tf.reduce_prod(tf.shape(x)[start:stop]) if known is None else known


def _reshaped(values: tf.Tensor, *like: tf.Tensor) -> tf.Tensor:
    """`values` with the shapes of these tensors, one after the other."""
    static = functools.reduce(tf.TensorShape.concatenate, [x.shape for x in like])
    values = tf.reshape(values, tf.concat([tf.shape(x) for x in like], 0))
    values.set_shape(static)  # Forward mode fails on `tf.ensure_shape` in a graph.
    return values
