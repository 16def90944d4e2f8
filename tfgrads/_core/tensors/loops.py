"""Control flow and buffers that work eagerly, in graphs and under XLA."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like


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


def written(
    stacks: Sequence[tf.Tensor], index: Any, values: Iterable[tf.Tensor]
) -> list[tf.Tensor]:
    return [with_row(rows, index, value) for rows, value in zip(stacks, values, strict=True)]


def with_row(matrix: tf.Tensor, index: Any, row: tf.Tensor) -> tf.Tensor:
    """pfor cannot index a `TensorArray` differently in each of its iterations."""
    if matrix.shape.num_elements() == 0:  # The kernel would refuse it.
        return matrix
    place, rows = tf.reshape(index, [1, 1]), tf.expand_dims(row, 0)
    return shaped_like(tf.tensor_scatter_nd_update(matrix, place, rows), matrix)
