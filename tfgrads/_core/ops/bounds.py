"""Interval arithmetic: the bounds of an op's result, from those of its float operands.

An infinite bound means that the values are finite and unbounded. None means that there is a pole.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Interval = tuple[float, float]
Bounds = Callable[..., Interval | None]


class Origin(enum.IntEnum):
    CONSTANT = 0  # Finite for certain.
    SMOOTH = 1  # Made from variables, or from data through a matrix product, by smooth ops.
    UNDEFINED = 2  # Never infinite, but it is NaN if something before it was not finite.
    DATA = 3  # As finite as an argument is, which may hold masks of −∞ or missing values.
    SINGULAR = 4  # It came through a pole, or through an op without bounds.


class Known(NamedTuple):
    """Whatever its origin, an element lies within the bounds or is NaN."""

    origin: Origin
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_finite(self) -> bool:
        return self.origin <= Origin.SMOOTH

    @property
    def is_ordinary(self) -> bool:
        """Whether it is certain to be neither zero, nor infinite, nor NaN."""
        return self.origin == Origin.CONSTANT and (self.low > 0 or self.high < 0)


FINITE, SINGULAR = Known(Origin.SMOOTH), Known(Origin.SINGULAR)
ZERO, ONE = Known(Origin.CONSTANT, 0, 0), Known(Origin.CONSTANT, 1, 1)


def within(low: float = -math.inf, high: float = math.inf) -> Bounds:
    return lambda *_: (low, high)


no_pole = within()


def hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def added(*terms: Interval) -> Interval:
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def sums(*terms: Interval) -> Interval:
    """Of any number of terms, none included."""
    low, high = hull(*terms)
    return 0 if low >= 0 else -math.inf, 0 if high <= 0 else math.inf


def difference(x: Interval, y: Interval) -> Interval:
    return x[0] - y[1], x[1] - y[0]


def product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


def magnitude(x: Interval) -> Interval:
    return max(0, x[0], -x[1]), max(-x[0], x[1])


def square(x: Interval) -> Interval:
    return product(magnitude(x), magnitude(x))


def quotient(x: Interval, y: Interval) -> Interval | None:
    return product(x, (1 / y[1], 1 / y[0])) if y[0] > 0 or y[1] < 0 else None


def power(x: Interval, y: Interval) -> Interval | None:
    if y[0] != y[1]:
        return None
    if y[0] >= 0 and y[0] % 1 == 0:
        return monotone(lambda b: b ** y[0])(x if y[0] % 2 else magnitude(x))
    return monotone(lambda b: b ** y[0], above=0)(x)


def monotone(f: Callable[..., Any], above: float = math.nan) -> Bounds:
    """For a function that rises or falls in all its operands, and may have a pole at `above`.

    Outside its domain it gives NaN.
    """

    def interval(*operands: Interval) -> Interval | None:
        ends = f(*map(np.array, operands))
        return None if operands[0][0] <= above else (ends.min(), ends.max())

    return interval
