"""Divided differences f[x₀, …, xₖ] to order 3, from samples of f and its derivatives at the nodes.

Where the nodes lie apart, the quotient of two lower differences serves. Where they are close it
cancels, and f[x₀, …, xₖ], the mean of f⁽ᵏ⁾ / k! over their simplex (Hermite and Genocchi), comes
from a corrected trapezoid rule. The relative errors peak where the two meet: for powers and
logarithms in float64, at about 1e-12, 1e-11 and 1e-8 for orders 1, 2 and 3.

Nodes and samples are [n, batch], with the nodes rising. A table is [nᵏ⁺¹, batch].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.control import traced_once
from tfgrads._core.tensors.dimensions import Size
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where
from tfgrads._numerics.matrices.algebra import like, size

HIGHEST_ORDER = 3


class Pick(NamedTuple):
    """A linear map that gives each tuple of nodes one row of a smaller table, and its transpose."""

    take: Callable[[tf.Tensor], tf.Tensor]
    give: Callable[[tf.Tensor], tf.Tensor]


class Level(NamedTuple):
    """How the differences of one order come from those below and from the samples."""

    head: Pick
    tail: Pick
    spread: tf.Tensor
    is_close: tf.Tensor
    # The trapezoid rule's terms: which derivative, at which node, and with what weight.
    terms: list[tuple[int, Pick, tf.Tensor]]


class DividedDifferences:
    """The linear map from samples to the table of one order.

    Which nodes count as close is judged once, by the `reference` samples.
    """

    def __init__(self, nodes: tf.Tensor, reference: Tensors, order: int) -> None:
        self._n, self._batch = size(nodes, 0), size(nodes, 1)
        count = len(reference) if order > 1 else min(len(reference), 3)
        length = _length(nodes, reference)
        self._levels = [_first_level(nodes, reference[:count], length)]
        for k in range(2, order + 1):
            self._levels.append(self._higher_level(nodes, k, count, length))

    def table(self, samples: Tensors) -> tf.Tensor:
        table = samples[0]
        for k, level in enumerate(self._levels, 1):
            rise = level.tail.take(table) - level.head.take(table)
            quotient = rise / replace_where(level.is_close, level.spread, 1)
            table = tf.where(level.is_close, _trapezoid(level.terms, samples, k), quotient)
            table = self._flat(table) if k == 1 else table
        return table

    def transposed(self, table: tf.Tensor, count: int) -> Tensors:
        shares: list[list[tf.Tensor]] = [[] for _ in range(count)]
        for k, level in reversed(list(enumerate(self._levels, 1))):
            table = tf.reshape(table, [self._n, self._n, self._batch]) if k == 1 else table
            close = keep_where(level.is_close, table)
            for j, pick, weight in level.terms:
                shares[j].append(pick.give(close * weight))
            apart = (table - close) / replace_where(level.is_close, level.spread, 1)
            table = level.tail.give(apart) - level.head.give(apart)
        shares[0].append(table)
        return [tf.add_n(terms) if terms else tf.zeros_like(table) for terms in shares]

    def _flat(self, pairs: tf.Tensor) -> tf.Tensor:
        return tf.reshape(pairs, [self._n * self._n, self._batch])

    def _higher_level(self, nodes: tf.Tensor, k: int, count: int, length: tf.Tensor) -> Level:
        n, every = self._n, tf.range(self._n ** (k + 1))
        places = _in_order([every // n**i % n for i in range(k + 1)])
        number = lambda digits: sum(digit * n**i for i, digit in enumerate(reversed(digits)))
        picks = [_gathering(place, n) for place in places]
        points = [pick.take(nodes) for pick in picks]
        spread = points[-1] - points[0]
        reach = tf.maximum(picks[0].take(length), picks[-1].take(length))
        widest = (2 * epsilon(nodes.dtype) ** (1 / 4), epsilon(nodes.dtype) ** (1 / 3))[k - 2]
        is_smooth = tf.gather(self._flat(self._levels[0].is_close), places[0] * n + places[-1])
        is_close = is_smooth & (spread <= reach * like(widest, reach))
        share = 1 / math.factorial(k + 1)
        terms = [(k, pick, like(share, nodes)) for pick in picks]
        if k + 1 < count:
            offsets = [x - points[0] for x in points]
            middle = tf.add_n(offsets) * like(1 / (k + 1), nodes)
            slant = like(share * (k + 1) / (2 * k + 4), nodes)
            terms += [(k + 1, p, (middle - x) * slant) for p, x in zip(picks, offsets, strict=True)]
        head, tail = (_gathering(number(digits), n**k) for digits in (places[:-1], places[1:]))
        return Level(head, tail, spread, is_close, terms)


def table(nodes: tf.Tensor, *samples: tf.Tensor, order: int) -> tf.Tensor:
    """From the reference samples, followed by as many others. Eagerly it is one call, not 100."""
    run = _traced_table if tf.executing_eagerly() else _table
    return run(nodes, *samples, order=order)


def _table(nodes: tf.Tensor, *samples: tf.Tensor, order: int) -> tf.Tensor:
    count = len(samples) // 2
    return DividedDifferences(nodes, samples[:count], order).table(samples[count:])


_traced_table = traced_once(_table, rank=2, same_shape=False)


def _first_level(nodes: tf.Tensor, samples: Tensors, length: tf.Tensor) -> Level:
    """Two-point Hermite quadrature, where the nodes are close and it agrees with f(b) − f(a).

    The two disagree across a kink or a jump, and where f varies faster than `length` says.
    """
    head = Pick(lambda x: tf.expand_dims(x, 1), lambda x: tf.reduce_sum(x, 1))
    tail = Pick(lambda x: tf.expand_dims(x, 0), lambda x: tf.reduce_sum(x, 0))
    gap, eps = tail.take(nodes) - head.take(nodes), epsilon(nodes.dtype)
    terms = [(1, pick, like(0.5, gap)) for pick in (head, tail)]
    if len(samples) > 2:
        slant = gap * like(1 / 12 if len(samples) == 3 else 1 / 10, gap)
        terms += [(2, head, slant), (2, tail, -slant)]
    if len(samples) > 3:
        bend = gap * gap * like(1 / 120, gap)
        terms += [(3, head, bend), (3, tail, bend)]
    reach = tf.maximum(length, tf.abs(nodes))
    levers = [like(1, reach), reach, reach * tf.minimum(reach, like(1, reach))]
    pairs = zip(samples, levers, strict=False)
    noise = tf.add_n([tf.abs(finite_part(x)) * lever for x, lever in pairs])
    either_end = lambda x, factor: tf.maximum(*(p.take(x * like(factor, x)) for p in (head, tail)))
    width = tf.abs(gap)
    # f may lose more digits than `noise` says. That matters most at tiny gaps, so allow more there.
    is_tiny = width <= either_end(reach, eps ** (1 / 3))
    allowed = either_end(noise, 4 * eps) * keep_where(is_tiny, like(eps ** (-1 / 3), gap), 1)
    rise = tail.take(samples[0]) - head.take(samples[0])
    is_refuted = tf.abs(rise - gap * _trapezoid(terms, samples, 1)) > allowed
    is_near = width <= either_end(reach, 3 * eps ** (1 / (2 * len(samples) - 1)))
    return Level(head, tail, gap, is_near & ~is_refuted, terms)


def _trapezoid(terms: list[tuple[int, Pick, tf.Tensor]], samples: Tensors, k: int) -> tf.Tensor:
    """A correction that is not finite is left out: the derivative above the k-th need not exist."""
    usable = {j: samples[j] if j == k else finite_part(samples[j]) for j, _, _ in terms}
    products = [pick.take(usable[j]) * weight for j, pick, weight in terms]
    return sum(products[1:], products[0])


def _length(nodes: tf.Tensor, samples: Tensors) -> tf.Tensor:
    """The distance over which f changes its character near each node, at most max(1, |x|)."""
    value, slope, bend = (tf.abs(finite_part(x)) for x in [*samples, tf.zeros_like(nodes)][:3])
    ratio = tf.math.divide_no_nan
    curved = tf.maximum(ratio(slope, bend), ratio(tf.sqrt(value), tf.sqrt(bend)))
    found = tf.where(bend > like(0, bend), curved, ratio(value, slope))
    return tf.clip_by_value(found, tf.abs(nodes) / 8, tf.maximum(tf.abs(nodes), like(1, nodes)))


def _gathering(rows: tf.Tensor, count: Size) -> Pick:
    give = lambda x: tf.math.unsorted_segment_sum(x, rows, count)
    return Pick(lambda x: tf.gather(x, rows), give)


def _in_order(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """An elementwise bubble sort."""
    for end in range(len(values) - 1, 0, -1):
        for i in range(end):
            values[i : i + 2] = tf.minimum(*values[i : i + 2]), tf.maximum(*values[i : i + 2])
    return values
