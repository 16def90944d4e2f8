"""Tensors with a weight that is not multiplied in yet, so that like terms merge for free."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import tensorflow as tf


class Term(NamedTuple):
    weight: float
    tensor: tf.Tensor

    def value(self) -> tf.Tensor:
        if abs(self.weight) == 1:
            return self.tensor if self.weight == 1 else tf.negative(self.tensor)
        return tf.multiply(self.tensor, tf.constant(float(self.weight), self.tensor.dtype))


Derivatives = Callable[[int], Term | None]  # By order, with None for zero.
Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def as_term(x: tf.Tensor | None) -> Term | None:
    return None if x is None else Term(1, x)


def scaled(term: Term | None, factor: float) -> Term | None:
    return term and Term(term.weight * factor, term.tensor)


def total(terms: Iterable[Term | None]) -> Term | None:
    """The sum of terms of one shape, with one multiplication for each weight but the smallest."""
    groups = collections.defaultdict(list)
    for weight, tensor in filter(None, terms):
        groups[weight].append(tensor)
    if not groups:
        return None
    least = min(groups, key=abs)
    others = [Term(w / least, _sum(group)).value() for w, group in groups.items() if w != least]
    return Term(least, _sum(groups[least] + others))


def leibniz(
    multiply: Product,
    a: Derivatives,
    b: Derivatives,
    k: int,
    *,
    commutes: bool = True,
    last: Product | None = None,
) -> Term | None:
    """(a b)⁽ᵏ⁾ = Σ C(k, j) a⁽ʲ⁾ b⁽ᵏ⁻ʲ⁾. A product that occurs twice is computed once.

    `last` multiplies a⁽ᵏ⁾ by b itself.
    """
    weights: dict[object, float] = collections.defaultdict(int)
    factors: dict[object, Callable[[], tf.Tensor]] = {}
    for j in range(k + 1):
        if (right := b(k - j)) and (left := a(j)):
            key = (frozenset if commutes else tuple)([id(left.tensor), id(right.tensor)])
            weights[key] += math.comb(k, j) * left.weight * right.weight
            product = last if last and j == k else multiply
            factors.setdefault(key, functools.partial(product, left.tensor, right.tensor))
    return total(Term(weights[key], factors[key]()) for key in factors if weights[key])


def _sum(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(tensors) if len(tensors) > 1 else tensors[0]
