"""Recalling a solve's states from last to first, while holding about 2 √n of n."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.loops import integer, loop, written
from tfgrads._core.tensors.placement import is_compiling

# A buffer of up to so many numbers has a fixed size, so that `tape.jacobian` can vectorize solves
# that take different numbers of steps.
_MOST_RESERVED = 1 << 19
_LEAST_BLOCK = 32


class Checkpoints:
    """Keeps the first state of each block of steps, and all the states of one block.

    Args:
        count: the number of steps.
        most: a bound on it, since XLA must know the size of each buffer.
        like: a state.
    """

    def __init__(self, count: tf.Tensor, most: Any, like: tf.Tensor) -> None:
        self._count, size = count, like.shape.num_elements()
        is_known = isinstance(most, int) and size is not None
        if is_compiling() or (is_known and 2 * math.isqrt(most) * size <= _MOST_RESERVED):
            self._block = math.isqrt(most) if isinstance(most, int) else _root(most)
            self._spare = most // self._block + 1
        else:
            self._block = tf.maximum(_root(count), tf.clip_by_value(count, 1, _LEAST_BLOCK))
            self._spare = count // self._block + 1

    def start(self, state: Tensors) -> Tensors:
        rooms = [tf.zeros([self._spare + self._block, *dimensions(x)], x.dtype) for x in state]
        return written(rooms, 0, state)

    def recall(
        self,
        k: tf.Tensor,
        is_new: tf.Tensor,
        goes_on: tf.Tensor,
        advance: Callable[[Any, Tensors], Tensors],
        kept: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """The state before step k, for k = count − 1 and then for each k below.

        Args:
            is_new: whether this is the first call for k.
            goes_on: whether to `advance(k, state)` once more, without keeping the result.
        """

        def replay(i: tf.Tensor, state: Tensors, kept: Tensors) -> Any:
            state = advance(i, state)
            slot = tf.where(i < k, self._slot(i + 1), integer(self._spare))
            return i + 1, state, written(kept, slot, state)

        begin = tf.where(is_new & tf.equal((k + 1) % self._block, 0), k + 1 - self._block, k)
        begin = tf.where(is_new & tf.equal(k + 1, self._count), integer(0), begin)
        state, end = [tf.gather(x, self._slot(begin)) for x in kept], k + tf.cast(goes_on, tf.int32)
        return loop(lambda i, *_: i < end, replay, begin, state, kept)[1:]

    def _slot(self, k: tf.Tensor) -> tf.Tensor:
        within = k % self._block
        return tf.where(within > 0, self._spare + within, k // self._block)


def _root(n: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.sqrt(tf.cast(n, tf.float64)), tf.int32)
