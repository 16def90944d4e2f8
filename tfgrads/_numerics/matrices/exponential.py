"""The matrix exponential by scaling and squaring, made of products alone, which XLA compiles.

The derivatives ride along through each product (Al-Mohy and Higham, 2009), so order k costs 3ᵏ
times as much as the value.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import loop
from tfgrads._core.tensors.precision import in_double, largest
from tfgrads._internals import kept_functional
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import MATRIX_AXES, diagonal, dot, like, plus_diagonal
from tfgrads._numerics.matrices.members import is_sound, or_identity, or_nan

# Within this norm, the series to degree 12 leaves out less than 1e-17 of exp(X) − I, or 3e-10.
_RADIUS = {tf.float64: 0.25, tf.float32: 1.0}
_MILD = 256

# A matrix and its mixed derivatives: bit i of an index stands for direction i. None is zero.
Jet = list[Any]


def exponential_along(a: tf.Tensor, along: Tensors) -> tf.Tensor:
    """exp(A), or its derivative along the directions, computed in double precision."""
    return _along(a, along, in_double)


def in_own_precision_unless_stiff(a: tf.Tensor, along: Tensors) -> tf.Tensor:
    """`exponential_along`. With few squarings, single precision loses no more than A's rounding."""
    if a.dtype.real_dtype != tf.float32:
        return exponential_along(a, along)
    is_mild = tf.reduce_all(_norms(a) <= _MILD)
    return either(
        is_mild, lambda: _along(a, along, lambda x: x), lambda: exponential_along(a, along)
    )


def _along(a: tf.Tensor, along: Tensors, widened: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    sound, radius = is_sound(a), _RADIUS.get(a.dtype.real_dtype, 1.0)
    wide = widened(or_identity(sound, a))
    norm = tf.clip_by_value(_norms(wide), radius, largest(wide.dtype) / 2**24)
    squarings = tf.math.ceil(tf.math.log(norm / like(radius, norm)) / like(math.log(2), norm))
    shrink = like(tf.pow(like(0.5, norm), squarings), wide)
    x = [wide * shrink]
    for e in along:
        x += [widened(e) * shrink, *[None] * (len(x) - 1)]
    return or_nan(sound, like(_squared(_less_identity(x), squarings), a))


def _norms(a: tf.Tensor) -> tf.Tensor:
    sums = tf.reduce_sum(tf.abs(tf.stop_gradient(a)), -1, keepdims=True)
    return tf.reduce_max(sums, MATRIX_AXES, keepdims=True)


def _product(x: Jet, y: Jet) -> Jet:
    """Leibniz's rule."""
    pairs = lambda s: ((x[t], y[s - t]) for t in range(s + 1) if t & s == t)
    terms = lambda s: [dot(p, q) for p, q in pairs(s) if p is not None and q is not None]
    return [_sum(terms(s)) for s in range(len(x))]


def _sum(terms: Iterable[tf.Tensor | None]) -> tf.Tensor | None:
    present = [term for term in terms if term is not None]
    return tf.add_n(present) if present else None


def _less_identity(x: Jet) -> Jet:
    """exp(X) − I in five products (Paterson and Stockmeyer, 1973)."""
    square = _product(x, x)
    powers = [x, square, _product(square, x), _product(square, square)]

    def four_terms(start: int, *rest: Jet) -> Jet:
        weights = (like(1 / math.factorial(start + k), x[0]) for k in (1, 2, 3, 4))
        terms = [
            [p if p is None else p * w for p in jet] for jet, w in zip(powers, weights, strict=True)
        ]
        return list(map(_sum, zip(*terms, *(_product(powers[-1], r) for r in rest), strict=True)))

    return four_terms(0, four_terms(4, four_terms(8)))


def _squared(f: Jet, squarings: tf.Tensor) -> tf.Tensor:
    """The last entry of the jet of I + F, squared so many times.

    Forming I + F rounds away a tiny F, such as the slow rates of a stiff system. Keeping F alone
    rounds away an I + F that has decayed. So each diagonal entry of I stays apart, in `ones`, until
    that of I + F falls below a half.
    """

    def step(done: tf.Tensor, f: Jet, ones: tf.Tensor) -> Any:
        twice = algebra.as_row(ones) + algebra.as_column(ones)
        pairs = zip(_product(f, f), f, strict=True)
        value, *rest = (tf.where(done < squarings, square + twice * x, x) for square, x in pairs)
        sizes = tf.abs(tf.stop_gradient(diagonal(value) + ones))
        joined = tf.where(sizes < like(0.5, sizes), ones, like(0, ones))
        after = [plus_diagonal(value, joined), *rest], ones - joined
        return done + like(1, done), *tf.nest.map_structure(shaped_like, after, start)

    f = [tf.zeros_like(f[0]) if x is None else x for x in f]
    start = f, tf.ones_like(diagonal(f[0]))
    with kept_functional():
        goes_on = lambda done, *_: tf.reduce_any(done < squarings)
        _, f, ones = loop(goes_on, step, like(0, squarings), *start)
    return f[-1] if f[1:] else plus_diagonal(f[0], ones)
