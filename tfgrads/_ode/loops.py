"""Control flow and buffers that work eagerly, in graphs and under XLA."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf


def choose(condition: tf.Tensor, x: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """`tf.where` on a scalar condition. Eagerly, a tape never hears of the side not taken."""
    if tf.executing_eagerly():
        return x if condition else otherwise
    return tf.where(condition, x, otherwise)


def loop(condition: Callable[..., Any], body: Callable[..., Any], *state: Any) -> Any:
    """`tf.while_loop`, without its overhead when eager."""
    if not tf.executing_eagerly():
        return tf.while_loop(condition, lambda *now: tuple(body(*now)), state)
    while condition(*state):
        state = body(*state)
    return state


def stack_from(first: tf.Tensor, length: Any) -> tf.TensorArray:
    """Room for tensors like `first`, which is written at once so that XLA knows their shape."""
    room = tf.TensorArray(first.dtype, length, element_shape=first.shape, clear_after_read=False)
    return room.write(0, first)


def stacked(rows: tf.TensorArray, times: tf.Tensor) -> tf.Tensor:
    """A row for each time."""
    result = rows.stack()
    result.set_shape(times.shape.concatenate(rows.element_shape))
    return result


def written(
    arrays: Sequence[tf.TensorArray], index: Any, values: Iterable[tf.Tensor]
) -> list[tf.TensorArray]:
    return [array.write(index, value) for array, value in zip(arrays, values, strict=True)]
