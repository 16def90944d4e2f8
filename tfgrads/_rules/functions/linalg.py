"""Linear algebra that is written in many ops, whose own derivatives are not the function's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.declare import function_rule
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.sparse import densify
from tfgrads._numerics.matrices import frechet, tridiagonal
from tfgrads._numerics.matrices.algebra import as_column, inner, like, outer, size
from tfgrads._numerics.matrices.exponential import in_own_precision_unless_stiff
from tfgrads._numerics.matrices.pseudoinverse import Truncation

Stock = Callable[..., Any]


@function_rule("tf.linalg.expm")
def expm(stock: Stock, a: Any, *rest: Any) -> tf.Tensor:
    """Right for stiff matrices, and compiles under XLA."""
    if not _internals.may_be_differentiated(a):
        return stock(a, *rest)

    def evaluate(a: tf.Tensor, along: Tensors) -> tf.Tensor:
        return in_own_precision_unless_stiff(a, along) if along else stock(a, *rest)

    return frechet.derivative(evaluate, tf.convert_to_tensor(a))


@function_rule("tf.linalg.pinv")
def pinv(stock: Stock, a: Any, rcond: Any, *rest: Any) -> tf.Tensor:
    """Right at tied singular values, as of the identity."""
    if not _internals.may_be_differentiated(a):
        return stock(a, rcond, *rest)
    with _internals.noting("Svd") as decompositions:
        inverse = stock(a, rcond, *rest)
    if len(decompositions) != 1:
        return inverse
    [([a], (s, u, v))] = decompositions

    def is_dropped() -> tf.Tensor:
        share = _longer_side(a) * (10 * epsilon(s.dtype)) if rcond is None else rcond
        return s <= as_column(tf.convert_to_tensor(share, s.dtype) * s[..., 0])

    return Truncation(s, u, v, is_dropped).inverse(a, inverse)


@function_rule("keras.ops.lstsq")
def least_squares(stock: Stock, a: Any, b: Any, rcond: Any, *rest: Any) -> tf.Tensor:
    """Right at tied singular values, as of the identity."""
    if not _internals.may_be_differentiated(a):
        return stock(a, b, rcond, *rest)
    with _internals.noting("Svd") as decompositions:
        solution = stock(a, b, rcond, *rest)
    if len(decompositions) != 1:
        return solution
    [([a], (s, u, v))] = decompositions

    def is_dropped() -> tf.Tensor:
        sizes = tf.math.real(s)
        least = like(epsilon(s.dtype), sizes)
        share = _longer_side(a) * least if rcond is None else like(rcond, sizes)
        return (sizes <= 0) | (sizes < tf.where(share < 0, least, share) * sizes[0])

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        a, b = known
        columns = lambda x: as_column(x) if b.shape.rank == 1 else x
        truncation, g = Truncation(s, u, v, is_dropped), columns(densify(upstream[0]))
        inverse = truncation.inverse(a)
        by_b = inner(inverse, g)
        by_a = truncation.pullback(a, inverse, outer(g, columns(b)))
        return [by_a, by_b[:, 0] if b.shape.rank == 1 else by_b]

    b = tf.convert_to_tensor(b, a.dtype)
    return attach(lambda *_: [solution], [a, b], pullback)[0]


@function_rule("tf.linalg.eigh_tridiagonal")
def eigh_tridiagonal(
    stock: Stock, alpha: Any, beta: Any, values_only: bool, select: str, ends: Any, *rest: Any
) -> Any:
    """Stock's gradient follows the bounds that its bisection starts from."""
    run = lambda alpha, beta: stock(alpha, beta, values_only, select, ends, *rest)
    if not _internals.may_be_differentiated(alpha, beta):
        return run(alpha, beta)
    alpha = tf.convert_to_tensor(alpha)
    if alpha.shape[0] <= 1:
        return run(alpha, beta)

    def pullback(known: Tensors, upstream: Tensors) -> Tensors:
        first = None if select == "v" else ends[0] if select == "i" else 0
        alpha, beta, *found = known
        return tridiagonal.pullback(alpha, beta, found, list(map(densify, upstream)), first)

    compute = lambda *diagonals: tf.nest.flatten(run(*diagonals))
    found = attach(compute, [alpha, tf.convert_to_tensor(beta)], pullback, reads_outputs=True)
    return found[0] if values_only else tuple(found)


def _longer_side(a: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.maximum(size(a, -2), size(a)), a.dtype.real_dtype)
