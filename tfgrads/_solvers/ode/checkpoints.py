"""Recalling a solve's states from last to first, while holding about √max_steps of them."""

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


def room(state: Tensors, max_steps: int) -> Tensors:
    """For the first states of a solve, which save a sweep of few steps from computing them again.

    Only XLA gets it, where the sweep would reserve as much anyway.
    """
    return _filled(state, _most_slots(max_steps)) if is_compiling() else []


def with_state(kept: Tensors, k: tf.Tensor, state: Tensors) -> Tensors:
    return written(kept, tf.minimum(k, dimensions(kept[0])[0] // 2), state) if kept else kept


class Checkpoints:
    """Keeps the first state of each block of steps, and evenly spaced states of one block.

    Args:
        count: the number of steps. Up to a quarter of `max_steps`, a block is kept whole.
        first: the first state.
        kept: the solve's `room`.
    """

    def __init__(self, count: tf.Tensor, max_steps: int, first: Tensors, kept: Tensors) -> None:
        slots, size = _most_slots(max_steps), first[0].shape.num_elements()
        self._count, self._slots, count = count, slots, tf.maximum(count, 1)
        if not (kept or is_compiling()) and (size is None or 2 * slots * size > _MOST_RESERVED):
            self._slots = tf.minimum(count, slots)
        self._block = (count - 1) // self._slots + 1
        self._spacing = (self._block - 1) // self._slots + 1
        self._is_known = tf.equal(self._block, 1) & bool(kept)
        self.start = list(kept or _filled(first, self._slots))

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
            is_kept = (i < k) & tf.equal((i + 1) % self._block % self._spacing, 0)
            slot = tf.where(is_kept, self._slot(i + 1), integer(self._slots))  # That one is spare.
            return i + 1, state, written(kept, slot, state)

        begin = k - k % self._block % self._spacing
        begin = tf.where(is_new & tf.equal((k + 1) % self._block, 0), k + 1 - self._block, begin)
        begin = tf.where(is_new & tf.equal(k + 1, self._count) & ~self._is_known, integer(0), begin)
        state, end = [tf.gather(x, self._slot(begin)) for x in kept], k + tf.cast(goes_on, tf.int32)
        return loop(lambda i, *_: i < end, replay, begin, state, kept)[1:]

    def _slot(self, k: tf.Tensor) -> tf.Tensor:
        within = k % self._block
        return tf.where(within > 0, self._slots + within // self._spacing, k // self._block)


def _most_slots(max_steps: int) -> int:
    return math.isqrt(max_steps) // 2 + 1


def _filled(state: Tensors, slots: Any) -> Tensors:
    return [tf.broadcast_to(x, [2 * slots, *dimensions(x)]) for x in state]
