"""Random numbers and bounded rejection inside compiled kernels.

Each number comes from the Philox block at a counter made of the seed, the element's position and
the round. So a draw depends neither on the other elements nor on how the work is cut up.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.tensors.selection import keep_where
from tfgrads.random._philox import open_unit_interval, philox

# Every proposal passes more than half of the time, so fewer than 1 draw in 1e30 runs out.
_MOST_ROUNDS = 100
# The low word of the counter holds the position, then the round, then the stream.
_ROUND_BIT, _STREAM_BIT = 48, 56


class Noise(NamedTuple):
    """The random numbers of a vector of elements."""

    seed: tuple[tf.Tensor, tf.Tensor]
    positions: tf.Tensor

    def uniforms(self, round_number: tf.Tensor | int = 0) -> list[tf.Tensor]:
        """Two independent float64 numbers for each element."""
        counter = self.positions + _shifted(round_number, _ROUND_BIT)
        words = (tf.bitcast(x, tf.uint64) for x in (self.seed[0], counter, self.seed[1]))
        return [open_unit_interval(bits) for bits in philox(*words)]

    def accepted(self, chance: Callable[[tf.Tensor], tf.Tensor], skipped: tf.Tensor) -> tf.Tensor:
        """Each element's first uniform number u to pass, which it does with `chance(u)`.

        Skipped elements get an arbitrary number at once. Round 0 is left for the caller.
        """

        def attempt(round_number: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            u, threshold = self.uniforms(round_number)
            passes = tf.math.is_nan(found) & (threshold < chance(u))
            return round_number + 1, tf.where(passes, u, found)

        return tf.while_loop(
            lambda _, found: tf.reduce_any(tf.math.is_nan(found)),
            attempt,
            (1, keep_where(skipped, tf.constant(0.5, tf.float64), math.nan)),
            maximum_iterations=_MOST_ROUNDS,
        )[1]


class Source(NamedTuple):
    """The random numbers of one call to a sampler. Different streams are independent."""

    shape: tf.Tensor
    static_shape: tf.TensorShape
    seed: tf.Tensor
    stream: int = 0

    def next_stream(self) -> "Source":
        return self._replace(stream=self.stream + 1)


def drawing(kernel: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Turn `kernel(noise, *vectors)` into `draw(source, *parameters)`, which has no gradient."""

    @functools.partial(compiled, broadcasts=True)
    def run(positions: tf.Tensor, key: tf.Tensor, high: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        return kernel(Noise((key, high), positions), *rest)

    def draw(source: Source, *parameters: tf.Tensor) -> tf.Tensor:
        positions = tf.range(tf.reduce_prod(source.shape)) + _shifted(source.stream, _STREAM_BIT)
        positions = tf.reshape(positions, source.shape)
        positions.set_shape(source.static_shape)
        spread = (tf.broadcast_to(tf.stop_gradient(x), source.shape) for x in parameters)
        draws = run(positions, *tf.unstack(source.seed), *spread)
        draws.set_shape(source.static_shape)
        return draws

    return draw


def _shifted(count: tf.Tensor | int, bit: int) -> tf.Tensor:
    return tf.cast(count, tf.int64) * tf.constant(np.int64(2**bit))
