"""Truncated Taylor series in several variables, so that one recurrence serves every order.

    a, x = variables((2, 1), a, x)
    exp(a * log(x)).derivative()  # ∂³/∂a²∂x of xᵃ

Series mix with tensors and Python numbers; put the series on the left of a tensor. Terms that
are known to be 0 or 1 cost no ops.

The recurrences are those of Griewank and Walther, Evaluating Derivatives, chapter 13. They have no
truncation error: every coefficient that is kept is exact but for rounding.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Orders = tuple[int, ...]
Coefficient: TypeAlias = Any  # A tensor or a Python number.
Operand: TypeAlias = Any  # A series or a coefficient.

_MOST_UNROLLED_TERMS = 4


class Taylor:
    """Σ terms[k] · Π εᵢ^kᵢ, without the powers of εᵢ above orders[i]. Absent terms are 0."""

    __array_priority__ = 200  # NumPy scalars leave the operation to us.

    def __init__(self, orders: Orders, terms: dict[Orders, Coefficient]) -> None:
        self.orders, self.terms = orders, terms

    @property
    def value(self) -> tf.Tensor:
        return self.terms[self.origin]

    @property
    def origin(self) -> Orders:
        return (0,) * len(self.orders)

    @property
    def dtype(self) -> tf.DType:
        return self.value.dtype

    @property
    def degree(self) -> int:
        """The highest power of `self - self.value` that survives the truncation."""
        return sum(n for i, n in enumerate(self.orders) if any(k[i] for k in self.terms))

    def derivative(self, orders: Orders | None = None) -> tf.Tensor:
        """A mixed partial derivative; by default the highest."""
        orders = self.orders if orders is None else orders
        found = _times(self.terms.get(orders, 0), math.prod(map(math.factorial, orders)))
        return tf.zeros_like(self.value) + found if _is_number(found) else found

    def differentiated(self) -> "Taylor":
        """The series of the partial derivative in the first variable, which is an order shorter."""
        terms = {(k[0] - 1, *k[1:]): _times(c, k[0]) for k, c in self.terms.items() if k[0]}
        return Taylor(self.shortened().orders, terms)

    def shortened(self) -> "Taylor":
        """Without the highest order of the first variable, to match `differentiated`."""
        orders = (self.orders[0] - 1, *self.orders[1:])
        return Taylor(orders, {k: c for k, c in self.terms.items() if k[0] <= orders[0]})

    def lift(self, other: Operand) -> "Taylor":
        """`other` as a series with this truncation."""
        return other if isinstance(other, Taylor) else Taylor(self.orders, {self.origin: other})

    def with_value(self, value: Coefficient) -> "Taylor":
        """The same derivatives around a value that was found more accurately."""
        return Taylor(self.orders, {**self.terms, self.origin: value})

    def map(self, function: Callable[[Coefficient], Coefficient]) -> "Taylor":
        return Taylor(self.orders, {k: function(c) for k, c in self.terms.items()})

    def __add__(self, other: Operand) -> "Taylor":
        sums = {k: _plus(self.terms.get(k, 0), c) for k, c in self.lift(other).terms.items()}
        return Taylor(self.orders, self.terms | sums)

    def __sub__(self, other: Operand) -> "Taylor":
        rests = {k: _minus(self.terms.get(k, 0), c) for k, c in self.lift(other).terms.items()}
        return Taylor(self.orders, self.terms | rests)

    def __mul__(self, other: Operand) -> "Taylor":
        if _is_number(other):
            return self.map(lambda c: _times(c, other))
        terms: dict[Orders, Coefficient] = {}
        for (i, c), (j, d) in itertools.product(self.terms.items(), self.lift(other).terms.items()):
            k = tuple(m + n for m, n in zip(i, j, strict=True))
            if all(m <= n for m, n in zip(k, self.orders, strict=True)):
                terms[k] = _plus(terms.get(k, 0), _times(c, d))
        return Taylor(self.orders, terms)

    def __truediv__(self, other: Operand) -> "Taylor":
        """One division, whatever the order."""
        if _is_number(other):
            return self * (1 / other)
        divisor = self.lift(other)
        inverse = tf.raw_ops.Reciprocal(x=divisor.value)
        terms: dict[Orders, Coefficient] = {}
        for k in _indices(self.orders):
            rest = self.terms.get(k, 0)
            for j, d in divisor.terms.items():
                i = tuple(m - n for m, n in zip(k, j, strict=True))
                if i in terms:
                    rest = _minus(rest, _times(d, terms[i]))
            if not _is(rest, 0) or k == self.origin:
                terms[k] = _times(rest, inverse)
        return Taylor(self.orders, terms)

    def __neg__(self) -> "Taylor":
        return self.map(lambda c: -c)

    def __rsub__(self, other: Operand) -> "Taylor":
        return self.lift(other) - self

    def __rtruediv__(self, other: Operand) -> "Taylor":
        return self.lift(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def variables(orders: Orders, *values: tf.Tensor) -> list[Taylor]:
    """A series for each value, to be differentiated `orders[i]` times in value i."""
    origin = (0,) * len(orders)
    units = [tuple(int(i == j) for j in range(len(orders))) for i in range(len(orders))]
    return [
        Taylor(orders, {origin: value, unit: 1} if order else {origin: value})
        for value, order, unit in zip(values, orders, units, strict=True)
    ]


def constant(value: tf.Tensor) -> Taylor:
    """A series in no variables, for getting plain values out of code written for series."""
    return Taylor((), {(): value})


def compose(x: Taylor, coefficients: Sequence[Coefficient]) -> Taylor:
    """f(x), from f⁽ᵏ⁾(x.value) / k! for k = 0 to `x.degree`."""
    step = Taylor(x.orders, {k: c for k, c in x.terms.items() if k != x.origin})
    return polynomial(coefficients[: x.degree + 1], step)


def apply(derivative: Callable[[int, tf.Tensor], tf.Tensor], x: Taylor) -> Taylor:
    """f(x), where `derivative(k, t)` is f⁽ᵏ⁾(t)."""
    return compose(x, [derivative(k, x.value) / math.factorial(k) for k in range(x.degree + 1)])


def polynomial(coefficients: Iterable[Operand], x: Operand) -> Operand:
    """Σ coefficients[k] · xᵏ by Horner's rule, for a series or a tensor x."""
    terms = [float(c) if isinstance(c, numbers.Real) else c for c in coefficients]
    while len(terms) > 1 and _is(terms[-1], 0):  # Leading zeros would make an infinite x NaN.
        terms.pop()
    total = x.lift(terms[-1]) if isinstance(x, Taylor) else tf.constant(terms[-1], x.dtype)
    for c in reversed(terms[:-1]):
        total = x * total + c if isinstance(x, Taylor) else _plus(_times(x, total), c)
    return total


def exp(x: Taylor) -> Taylor:
    value = tf.exp(x.value)
    return compose(x, [_times(value, 1 / math.factorial(k)) for k in range(x.degree + 1)])


def log(x: Taylor) -> Taylor:
    coefficients = [-((-1) ** k) / k for k in range(1, x.degree + 1)]
    return compose(x / x.value, [tf.math.log(x.value), *coefficients])


def sqrt(x: Taylor) -> Taylor:
    binomials = itertools.accumulate(
        range(x.degree), lambda c, k: c * (0.5 - k) / (k + 1), initial=1.0
    )
    return compose(x / x.value, list(binomials)) * tf.sqrt(x.value)


def where(condition: tf.Tensor, x: Operand, y: Operand) -> Taylor:
    """`tf.where`, term by term. At least one of x and y is a series."""
    like = x if isinstance(x, Taylor) else y
    x, y = like.lift(x), like.lift(y)
    dtype = (y if _is_number(x.value) else x).dtype

    def choose(c: Coefficient, d: Coefficient) -> tf.Tensor:
        c, d = (tf.convert_to_tensor(e, dtype) for e in (c, d))
        return tf.raw_ops.SelectV2(condition=condition, t=c, e=d)

    keys = {**x.terms, **y.terms}
    return Taylor(like.orders, {k: choose(x.terms.get(k, 0), y.terms.get(k, 0)) for k in keys})


def fold(
    step: Callable[..., Sequence[Taylor]],
    start: Sequence[Operand],
    rows: Sequence[Sequence[float]],
    like: Taylor,
) -> Sequence[Taylor]:
    """Apply `state = step(*state, *row)` for each row, to series shaped and truncated as `like`.

    For short series the steps are unrolled, which runs several times as fast. For longer ones they
    run in a loop, which compiles faster; the row then arrives as scalar tensors.
    """
    state: Sequence[Taylor] = [like.lift(x) for x in start]
    if math.prod(n + 1 for n in like.orders) <= _MOST_UNROLLED_TERMS:
        return functools.reduce(lambda state, row: step(*state, *row), rows, state)
    table, zero = tf.constant(rows, like.dtype), tf.zeros_like(like.value)

    def dense(state: Sequence[Taylor]) -> list[dict[Orders, tf.Tensor]]:
        return [{k: zero + x.terms.get(k, 0) for k in _indices(like.orders)} for x in state]

    def body(i: tf.Tensor, terms: list[dict[Orders, tf.Tensor]]) -> tuple[Any, ...]:
        row = tf.unstack(tf.gather(table, i))
        return i + 1, dense(step(*(Taylor(like.orders, t) for t in terms), *row))

    count = len(rows)
    _, terms = tf.while_loop(
        lambda i, _: i < count, body, (0, dense(state)), maximum_iterations=count
    )
    return [Taylor(like.orders, t) for t in terms]


def _indices(orders: Orders) -> Iterable[Orders]:
    return itertools.product(*(range(n + 1) for n in orders))


def _is_number(c: Coefficient) -> bool:
    return isinstance(c, int | float)


def _is(c: Coefficient, number: int) -> bool:
    return _is_number(c) and c == number


# Raw ops trace several times as fast as operators. They take their dtype from the first operand.
def _binary(op: Callable[..., tf.Tensor], c: Coefficient, d: Coefficient) -> tf.Tensor:
    dtype = (d if _is_number(c) else c).dtype
    c, d = (tf.constant(float(e), dtype) if _is_number(e) else e for e in (c, d))
    return op(x=c, y=d)


def _plus(c: Coefficient, d: Coefficient) -> Coefficient:
    if _is(c, 0) or _is(d, 0):
        return d if _is(c, 0) else c
    return c + d if _is_number(c) and _is_number(d) else _binary(tf.raw_ops.AddV2, c, d)


def _minus(c: Coefficient, d: Coefficient) -> Coefficient:
    if _is(c, 0) or _is(d, 0):
        return -d if _is(c, 0) else c
    return c - d if _is_number(c) and _is_number(d) else _binary(tf.raw_ops.Sub, c, d)


def _times(c: Coefficient, d: Coefficient) -> Coefficient:
    if _is(c, 1) or _is(d, 1):
        return d if _is(c, 1) else c
    return c * d if _is_number(c) and _is_number(d) else _binary(tf.raw_ops.Mul, c, d)
