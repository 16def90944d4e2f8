"""Recalling a sweep's states from last to first, while holding about 2 √n of n."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._ode.loops import loop, stack_from, written

State = list[tf.Tensor]
Kept = tuple[list[tf.TensorArray], list[tf.TensorArray]]


class Checkpoints:
    """Keeps the first state of each block of steps, and all the states of one block.

    Args:
        advance: maps k and the state before step k to the state after it.
        count: the number of steps.
        most: a bound on it. XLA must know the size of each buffer.
    """

    def __init__(self, advance: Callable[[Any, State], State], count: tf.Tensor, most: int) -> None:
        self._advance, self._count, self._block = advance, count, math.isqrt(most - 1) + 1

    def start(self, state: State) -> Kept:
        firsts = [stack_from(x, self._block + 1) for x in state]
        return firsts, [stack_from(x, self._block) for x in state]

    def recall(self, k: tf.Tensor, kept: Kept) -> tuple[State, Kept]:
        """The state before step k. Call it for k = count − 1 and then for each k below."""
        block = self._block

        def replay(i: tf.Tensor, state: State, firsts: Any, current: Any) -> Any:
            # A block's first state is the last to be written in its place.
            firsts = written(firsts, (i + block - 1) // block, state)
            return i + 1, self._advance(i, state), firsts, written(current, i % block, state)

        begin = tf.where(tf.equal((k + 1) % block, 0), k + 1 - block, k + 1)
        begin = tf.where(tf.equal(k + 1, self._count), 0, begin)
        state = [states.read(begin // block) for states in kept[0]]
        _, _, firsts, current = loop(lambda i, *_: i <= k, replay, begin, state, *kept)
        return [states.read(k % block) for states in current], (firsts, current)
