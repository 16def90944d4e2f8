"""Ops that build a tensor from a few numbers or from its rows."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import Stack, Step, constant, vary_only
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.dimensions import dimensions, product, rank, reshape
from tfgrads._core.tensors.selection import keep_where, replace_where


def _units(step: Step, index: Any, *settings: Any) -> Stack | None:
    if not vary_only([index, *settings], [0]):
        return None
    axis, is_unit = step.attributes["axis"], [constant(x) for x in settings[1:]] == [1, 0]
    [values] = step.run([index.values, *settings], axis=axis + (axis >= 0))
    pick = index.pick if is_unit and index.shape.rank == 0 else None
    return Stack(values, step.outputs[0].shape, pick)


@withheld_formula("OneHot", widened=True, selects=True, stacking=_units)
def one_hot(indices: tf.Tensor, depth: tf.Tensor, *, axis: int) -> Partials:
    """Stock has no gradient; `on_value` and `off_value` get one."""
    is_on = tf.raw_ops.OneHot(indices=indices, depth=depth, on_value=1, off_value=0, axis=axis) > 0
    by_on = lambda g: tf.reduce_sum(keep_where(is_on, g))
    return None, None, by_on, lambda g: tf.reduce_sum(replace_where(is_on, g))


@withheld_formula("RaggedRange", widened=True)
def ragged_range(
    starts: tf.Tensor, _: tf.Tensor, deltas: tf.Tensor, outs: list[tf.Tensor]
) -> Partials:
    """Stock has no gradient; `starts` and `deltas` get one."""
    rows = tf.ragged.row_splits_to_segment_ids(outs[0], out_type=tf.int32)
    steps = tf.range(tf.size(rows)) - tf.gather(tf.cast(outs[0], tf.int32), rows)

    def summed(g: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """A scalar serves all the rows."""
        sums = tf.math.unsorted_segment_sum(g, rows * rank(x), product(dimensions(x)))
        return reshape(sums, dimensions(x))

    by_deltas = lambda _, g: summed(times(tf.cast(steps, g.dtype), g), deltas)
    return lambda _, g: summed(g, starts), None, by_deltas


@formula("ParallelConcat")
def parallel_stack(*, N: int) -> Partials:
    """Stock has no rule."""
    rows = shared(lambda g: tf.split(g, N))
    return [lambda g, i=i: rows(g)[i] for i in range(N)]
