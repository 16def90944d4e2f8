"""A pattern may rely on the zeros of a captured tensor, and so not hold for derivatives in that."""

import math

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors, link, localize
from tfgrads._core.tensors.selection import filled_like, keep_where
from tfgrads._core.tensors.sparse import densify


def followed(captures: Tensors) -> frozenset[int]:
    """By identity, those that a tape or an accumulator follows now. They are no constants."""
    return frozenset(id(x) for x in captures if _internals.is_followed([x]))


def guarded(values: Tensors, captures: Tensors, relied: frozenset[int]) -> list[tf.Tensor]:
    """The values of the captures. A graph's later derivative in one that is relied on is NaN."""
    is_exposed = lambda x: id(x) in relied and not tf.executing_eagerly()
    return [
        _with_loud_derivative(y) if is_exposed(x) else y
        for x, y in zip(captures, values, strict=True)
    ]


def _with_loud_derivative(x: tf.Tensor) -> tf.Tensor:
    x = localize(x)
    backward = lambda _: [filled_like(x, math.nan)]
    forward = lambda t: [keep_where(tf.equal(densify(t), 0), densify(t), math.nan)]
    return link([x], [x], backward, forward)[0]
