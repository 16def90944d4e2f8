"""The pseudoinverse, with its derivatives at constant rank (Golub and Pereyra, 1973)."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.batched import attach_batched
from tfgrads._numerics.matrices.algebra import adjoint, dot, inner, is_wide, outer
from tfgrads._numerics.matrices.members import sparing


def pseudoinverse(a: tf.Tensor, value: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """X = `value(a)`, which decides the rank. Its derivatives are products of A and X alone."""

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        g = upstream[0]
        if is_wide(a):
            pull = lambda a, x: adjoint(_tall_pullback(adjoint(a), adjoint(x), adjoint(g)))
        else:
            pull = lambda a, x: _tall_pullback(a, x, g)
        return [sparing(pull, known, upstream)]

    return attach_batched(lambda a: [value(a)], [a], pullback, reads_outputs=True)[0]


def _tall_pullback(a: tf.Tensor, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """(I − A X) Gᴴ X Xᴴ + Xᴴ X Gᴴ (I − X A) − Xᴴ G Xᴴ, with no product larger than A."""
    shared = outer(x, g)
    # Each projection comes first, so that no product holds X three times and overflows.
    left, right = adjoint(g) - dot(a, shared), shared - dot(shared, dot(x, a))
    return dot(left, outer(x, x)) + inner(x, right - outer(g, x))
