"""Derivatives of any order of a primary matrix function, from its values at block triangles."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.batched import attach_batched
from tfgrads._core.rules.absorbing import unless_dropped
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.matrices.algebra import adjoint, divided, like, scale_of, size
from tfgrads._numerics.matrices.members import is_sound, is_used, or_identity, or_nan

Evaluate = Callable[[tf.Tensor, Tensors], tf.Tensor]


def derivative(evaluate: Evaluate, a: tf.Tensor, directions: Tensors = ()) -> tf.Tensor:
    """`evaluate(a, directions)`, the derivative of f at A along each of the directions.

    tr(G Dᵏf(A)[E₁, …, Eₖ]) is symmetric in G and all the E, so every gradient is of the same kind.
    """

    def compute(a: tf.Tensor, *along: tf.Tensor) -> Tensors:
        result = evaluate(a, along)

        def absorbed() -> tf.Tensor:
            moves = functools.reduce(tf.logical_and, map(is_used, along))
            return keep_where(moves | is_sound(result), result)

        return [unless_dropped(lambda: result, absorbed) if along else result]

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        (a, *along), dual = known, adjoint(upstream[0])
        others = ([*along[:i], *along[i + 1 :]] for i in range(len(along)))
        return [adjoint(derivative(evaluate, a, [*kept, dual])) for kept in (along, *others)]

    def pushforward(known: Tensors, tangents: Tensors) -> Tensors:
        a, *along = known
        changed = ([*along[:i], tangents[i + 1], *along[i + 1 :]] for i in range(len(along)))
        return [tf.add_n([derivative(evaluate, a, e) for e in ([*along, tangents[0]], *changed)])]

    return attach_batched(compute, [a, *directions], pullback, pushforward)[0]


def through_blocks(f: Callable[[tf.Tensor], tf.Tensor], a: tf.Tensor, along: Tensors) -> tf.Tensor:
    """Dᵏf(A)[E₁, …, Eₖ] from f at a matrix 2ᵏ times as wide (Higham and Relton, 2014).

    The corner of f([[A, E], [0, A]]) is f's derivative at A along E (Mathias, 1996).
    """
    if not along:
        return f(a)

    def triangle(a: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.concat([a, e], -1), tf.concat([tf.zeros_like(a), a], -1)], -2)

    rest = [triangle(e, tf.zeros_like(e)) for e in along[1:]]
    return through_blocks(f, triangle(a, along[0]), rest)[..., : size(a), size(a) :]


def logarithm_along(a: tf.Tensor, along: Tensors) -> tf.Tensor:
    """A derivative of logm, of order 1 or more, at a regular A.

    The kernel judges eigenvalues as close by an absolute gap, and never returns from some NaN. So
    it gets only finite matrices, with entries of the size of 1.
    """
    sound = is_sound(tf.concat([a, *along], -1))
    a = or_identity(sound, a)
    scale, along = scale_of(a), [or_identity(sound, e) for e in along]
    lengths = [scale_of(e) for e in along]
    result = through_blocks(tf.linalg.logm, divided(a, scale), list(map(divided, along, lengths)))
    for length in lengths:
        result *= like(length / scale, a)
    return or_nan(sound, result)
