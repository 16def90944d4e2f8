"""One row after another: in Python, as copies in a graph, or in a graph's loop."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.lists import added
from tfgrads._core.tensors.dimensions import Size, shaped_like
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.sparse import densify

Tensors = list[tf.Tensor]
Row = Callable[[Any], Tensors]

_MOST_COPIES_UNDER_A_TAPE = 32


def is_unrolled(count: Size, most_copies: float) -> bool:
    """A tape around a compiled function cannot differentiate a loop in it, so that gets more."""
    if is_compiling() and _internals.could_possibly_record():
        most_copies = max(most_copies, _MOST_COPIES_UNDER_A_TAPE)
    return tf.executing_eagerly() or (isinstance(count, int) and count <= most_copies)


def looped(
    row: Row,
    count: Size,
    like: Sequence[Any],
    *,
    first: Tensors | None = None,
    summed: bool = False,
    most_copies: float = 0,
) -> Tensors:
    """The tensors `row(k)`, which are shaped like `like`, stacked or summed over k.

    Args:
        first: row 0, if it has been computed.
        summed: a row may then hold `IndexedSlices`, which are added in place.
        most_copies: up to so many rows, a graph holds a copy of the ops for each.
    """
    start = int(first is not None)
    if is_unrolled(count, most_copies):
        rows = itertools.chain([first] if first is not None else [], map(row, range(start, count)))
        if summed:
            totals = list(map(densify, next(rows)))
            return functools.reduce(lambda a, b: list(map(added, a, b)), rows, totals)
        return list(map(tf.stack, zip(*rows, strict=True)))
    # A graph learns the shapes from a first row, so there is one even if none is wanted.
    turns = count if isinstance(count, int) else tf.maximum(count, 1)
    if summed:
        state = first or [tf.zeros_like(x) for x in like]
        add = lambda _, total, x: shaped_like(added(total, x), total)
    else:
        state = [tf.TensorArray(x.dtype, turns, element_shape=x.shape) for x in like]
        add = lambda k, array, x: array.write(k, x)
        state = list(map(functools.partial(add, 0), state, first)) if first else state

    def step(k: tf.Tensor, state: list[Any]) -> tuple[Any, ...]:
        return k + 1, [add(k, old, x) for old, x in zip(state, row(k), strict=True)]

    _, state = tf.while_loop(
        lambda k, _: k < turns,
        step,
        (start, list(state)),
        parallel_iterations=1,
        maximum_iterations=turns - start,
    )
    return list(state) if summed else [array.stack()[:count] for array in state]
