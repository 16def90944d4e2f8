"""Control flow and buffers that work eagerly, in graphs and under XLA."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, shaped_like

Rows: TypeAlias = tf.Tensor | tf.TensorArray


def choose(condition: tf.Tensor, x: Any, otherwise: Any) -> Any:
    """`tf.where` on a scalar condition, for two structures of tensors.

    Eagerly, a tape never hears of the side not taken.
    """
    if tf.executing_eagerly():
        return x if condition else otherwise
    select = lambda a, b: tf.raw_ops.SelectV2(condition=condition, t=a, e=b)
    return tf.nest.map_structure(select, x, otherwise)


def loop(condition: Callable[..., Any], body: Callable[..., Any], *state: Any) -> Any:
    """`tf.while_loop`, without its overhead when eager."""
    if not tf.executing_eagerly():
        return tf.while_loop(condition, lambda *now: tuple(body(*now)), state)
    while condition(*state):
        state = body(*state)
    return state


def integer(value: Any) -> tf.Tensor:
    """A counter for a loop, which stays an int32 tensor under NumPy's behaviour too."""
    return tf.convert_to_tensor(value, tf.int32)


def stack_from(first: tf.Tensor, length: Any) -> Rows:
    """Room for vectors or scalars like `first`, which is the first of them."""
    if tf.executing_eagerly():
        return tf.TensorArray(first.dtype, length, clear_after_read=False).write(0, first)
    # pfor cannot index a TensorArray differently in each of its iterations.
    return tf.broadcast_to(first, [length, *dimensions(first)])


def stacked(rows: Rows, like: tf.Tensor) -> tf.Tensor:
    """A row for each entry of the vector `like`."""
    result = rows.stack() if isinstance(rows, tf.TensorArray) else rows
    result.set_shape(like.shape.concatenate(result.shape[1:]))
    return result


def written(stacks: Sequence[Rows], index: Any, values: Iterable[tf.Tensor]) -> list[Rows]:
    def write(rows: Rows, value: tf.Tensor) -> Rows:
        if isinstance(rows, tf.TensorArray):
            return rows.write(index, value)
        return shaped_like(with_row(rows, index, value), rows)

    return [write(rows, value) for rows, value in zip(stacks, values, strict=True)]


def with_row(matrix: tf.Tensor, index: Any, row: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(matrix, tf.reshape(index, [1, 1]), tf.expand_dims(row, 0))
