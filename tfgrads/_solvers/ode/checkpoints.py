"""Recalling a solve's states from last to first, while holding about 2 √n of n."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.loops import integer, loop, stack_from, written
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._solvers.ode.system import Tensors

# A buffer of up to so many numbers has a fixed size, so that `tape.jacobian` can vectorize solves
# that take different numbers of steps.
_MOST_RESERVED = 1 << 19


class Checkpoints:
    """Keeps the first state of each block of steps, and all the states of one block.

    Args:
        count: the number of steps.
        most, more: their sum bounds it, since XLA must know the size of each buffer.
        like: a state.
    """

    def __init__(self, count: tf.Tensor, most: int, more: Any, like: tf.Tensor) -> None:
        block, size = math.isqrt(most - 1) + 1, like.shape[0]
        self._count, self._block, self._spare = count, block, (most + more) // block + 1
        if not is_compiling() and (size is None or 2 * block * size > _MOST_RESERVED):
            self._block = tf.clip_by_value(count, 1, block)
            self._spare = count // self._block + 1

    def start(self, state: Tensors) -> Tensors:
        return [stack_from(x, self._spare + self._block) for x in state]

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
