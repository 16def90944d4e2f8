"""Linear recurrences, whose gradients are linear recurrences again and so are right at zeros.

Tensors here have the shape [outer, length, inner], and chains run along the middle axis.
They are solved by recursive doubling (Kogge and Stone, 1973), which never divides. Its error is at
most length · eps of the sum of the terms' sizes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.masks import masked_product
from tfgrads._core.tensors.control import traced_once
from tfgrads._core.tensors.dimensions import Size, along_axis, dimensions, reshape


class Chain(NamedTuple):
    """Runs of linked elements. `starts` marks each run's first, and `step` is its direction."""

    starts: tf.Tensor
    step: int = 1

    @classmethod
    def of_length(cls, length: tf.Tensor, step: int = 1) -> "Chain":
        first = 0 if step == 1 else length - 1
        return cls(tf.equal(tf.range(length), first)[None, :, None], step)

    @classmethod
    def of_runs(cls, labels: tf.Tensor) -> "Chain":
        """A run for each stretch of equal labels."""
        labels = labels[None, :, None]
        first = cls.of_length(tf.size(labels)).starts
        return cls(first | tf.not_equal(labels, rolled(labels, 1)))

    def reversed(self) -> "Chain":
        starts = rolled(tf.cast(self.starts, tf.float32), -self.step)  # A GPU cannot roll booleans.
        return Chain(tf.cast(starts, tf.bool), -self.step)

    def previous(self, x: tf.Tensor, first: float = 0) -> tf.Tensor:
        """Each element's predecessor, and `first` for those without one."""
        return self.restarted(rolled(x, self.step), first)

    def restarted(self, x: tf.Tensor, first: float = 0) -> tf.Tensor:
        return tf.where(self.starts, tf.constant(first, x.dtype), x)

    def units(self, like: tf.Tensor) -> tf.Tensor:
        """1 where a run starts, and 0 elsewhere."""
        return self.restarted(tf.zeros_like(like), 1)


class Scan(NamedTuple):
    """The options of a scan op, and the way from them to an inclusive scan along a chain."""

    axis: Size
    exclusive: bool
    reverse: bool

    @property
    def step(self) -> int:
        return -1 if self.reverse else 1

    def run(self, op: Callable[..., tf.Tensor], x: tf.Tensor, backward: bool = False) -> tf.Tensor:
        return op(x=x, axis=self.axis, exclusive=self.exclusive, reverse=self.reverse != backward)

    def chain(self, arranged: tf.Tensor) -> Chain:
        return Chain.of_length(dimensions(arranged)[1], self.step)

    def from_outputs(self, y: tf.Tensor) -> tf.Tensor:
        return along_axis(y, self.axis)

    def from_inputs(self, x: tf.Tensor, neutral: float = 0) -> tf.Tensor:
        """An exclusive scan is an inclusive one of each element's predecessor."""
        x = along_axis(x, self.axis)
        return self.chain(x).previous(x, neutral) if self.exclusive else x

    def to_inputs(self, gradient: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """The transpose of `from_inputs`."""
        if self.exclusive:
            gradient = rolled(self.chain(gradient).restarted(gradient), -self.step)
        return reshape(gradient, dimensions(like))


def rolled(x: tf.Tensor, by: Any) -> tf.Tensor:
    return tf.roll(x, by, 1)


def recurrence(a: tf.Tensor, b: tf.Tensor, step: int) -> tf.Tensor:
    """The h with h[i] = a[i] · h[i − step] + b[i]. `a` must be 0 wherever a run starts."""

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        a, b = inputs
        in_b = recurrence(rolled(tf.math.conj(a), -step), tf.convert_to_tensor(upstream[0]), -step)
        return masked_product(tf.math.conj(rolled(recurrence(a, b, step), step)), in_b), in_b

    return attach(lambda a, b: [_solve(a, b, step=step)], [a, b], pullback)[0]


def by_doubling(
    multiply: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], a: tf.Tensor, b: tf.Tensor, step: int
) -> tf.Tensor:
    """`recurrence`, in log₂(length) rounds that each compose stretches twice as long.

    `rolled` wraps around, and only the 0 at a run's start cuts that off. So `multiply` must give 0
    whenever its first factor is 0.
    """

    def doubled(shift: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> Tensors:
        return shift + shift, multiply(a, rolled(a, shift)), multiply(a, rolled(b, shift)) + b

    length, start = tf.shape(a, tf.int64)[1], (tf.constant(step, tf.int64), a, b)
    unfinished = lambda shift, a, b: tf.abs(shift) < length
    _, _, h = tf.while_loop(unfinished, doubled, start, maximum_iterations=32)
    return h


@traced_once
def _solve(a: tf.Tensor, b: tf.Tensor, *, step: int) -> tf.Tensor:
    return by_doubling(masked_product, a, b, step)
