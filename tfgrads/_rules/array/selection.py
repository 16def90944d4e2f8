"""Ops that copy, reorder or pick out elements."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import Labelled, Site, Wiring, by_labels, stacking, within_last
from tfgrads._core.ops.bounds import hull
from tfgrads._core.ops.records import FIRST, describe
from tfgrads._core.ops.stack import Stack, constant, prefixed, repeated
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors import dimensions as dims
from tfgrads._rules.array.indexing import add_along_axis

_ops = tf.raw_ops


def _permuted(step: Step, x: Any, permutation: Any) -> list[tf.Tensor] | None:
    if isinstance(permutation, Stack):
        return None
    return step.run([x.compact, prefixed(0, stacking.past_rows(permutation, x.shape.rank))])


@formula("Snapshot", "DeepCopy", "GuaranteeConst", sparse=True, linear=FIRST, selects=True)
def copy() -> Partial:
    """Stock has no rule."""
    return lambda g: g


@formula(
    "Transpose",
    "ConjugateTranspose",
    linear=FIRST,
    bounds=hull,
    uses_all=True,
    stacking=_permuted,
    moves=FIRST,
)
def transpose(_: None, permutation: tf.Tensor, *, op_type: str) -> Partial:
    """Works with negative axes in the permutation."""
    order = dims.integers(permutation)
    if isinstance(order, list):
        inverse = sorted(range(len(order)), key=lambda i: order[i] % len(order))
    else:
        inverse = tf.math.invert_permutation(order % tf.size(order))
    return lambda g: getattr(_ops, op_type)(x=g, perm=inverse)


@formula("TopKV2", stacking=stacking.over_leading_axes(), reads=within_last(1))
def top_k(x: tf.Tensor, *, outs: list[tf.Tensor]) -> Partial:
    """Works with int16 and int64 indices, and for empty tensors."""
    last = dims.rank(x) - 1
    return lambda g, _: add_along_axis(g, outs[1], dims.dimensions(x), last, batch_dims=last)


@formula("ApproxTopK")
def approximate_top_k(x: tf.Tensor, *, outs: list[tf.Tensor], reduction_dimension: int) -> Partial:
    """Works with unknown shapes."""
    shape, axis = dims.dimensions(x), reduction_dimension % dims.rank(x)
    outer, inner = (
        dims.product(dims.between(shape, 0, axis)),
        dims.product(dims.between(shape, axis + 1, None)),
    )
    length, count = shape[axis], dims.dimensions(outs[1])[axis]
    in_rows = lambda y: dims.swap_middle_axes(y, [outer, count, inner, 1])

    def partial(g: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        rows = [outer, inner, length, 1]
        sums = add_along_axis(
            in_rows(g), dims.reshape(in_rows(outs[1]), [outer, inner, count]), rows, 2, 2
        )
        return dims.reshape(dims.swap_middle_axes(sums, rows), shape)

    return partial


@formula("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", widened=True)
def unique(x: tf.Tensor, *axes: tf.Tensor, outs: list[tf.Tensor]) -> Partial:
    """Stock has no rule. Equal elements share the gradient evenly."""
    groups, axis = outs[1], _only_axis(axes[0]) % dims.rank(x) if axes else 0
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(groups), groups, tf.size(groups))
    along_axis = dims.joined([-1], dims.ones(dims.rank(x) - axis - 1))
    equals = tf.reshape(tf.cast(tf.gather(sizes, groups), x.dtype), along_axis)
    return lambda g, *_: dims.shaped_like(tf.gather(g, groups, axis=axis) / equals, x)


@formula("ListDiff")
def list_difference(x: tf.Tensor, *, outs: list[tf.Tensor]) -> Partial:
    """Stock has no rule."""
    return lambda g, _: add_along_axis(g, outs[1], dims.dimensions(x), 0)


@formula("StatelessShuffle")
def shuffle(x: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor) -> Partial:
    """Stock has no rule."""
    shape = dims.dimensions(x)
    count = dims.product(shape[:1])
    order = _ops.StatelessShuffle(value=tf.range(count), key=key, counter=counter, alg=algorithm)
    inverse = tf.math.invert_permutation(order)
    return lambda g: dims.reshape(
        tf.gather(dims.reshape(g, [count, dims.product(shape[1:])]), inverse), shape
    )


describe("ReverseV2", linear=FIRST, uses_all=True, selects=True, stacking=stacking.along_axes(1))


def _rolled(site: Site) -> Wiring | None:
    """By a shift that is not known."""
    if (axes := site.known(2)) is None:
        return None
    rank = len(site.shape)
    labels = [i - rank if i in np.ravel(axes % rank) else i for i in range(rank)]
    return by_labels(Labelled(site.results, labels), Labelled(site.sources, range(rank)))


@stacking.stacks("Roll", linear=FIRST, selects=True, reads=_rolled)
def rolled(step: Step, x: Any, shifts: Any, axes: Any) -> Any:
    if not isinstance(shifts, Stack) or (known := constant(axes)) is None:
        return stacking.along_axes(2)(step, x, shifts, axes)
    y, by_axis = repeated(x, shifts.count), dims.reshape(shifts.values, [shifts.count, -1])
    for i, axis in enumerate(axis % x.shape.rank + 1 for axis in tf.nest.flatten(known)):
        size = tf.shape(y, by_axis.dtype)[axis]
        y = tf.gather(y, (tf.range(size) - by_axis[:, i, None]) % size, axis=axis, batch_dims=1)
    return y


stacking.mend_pfor("Roll")  # Its converter takes a negative axis for the next one.


def _only_axis(axes: tf.Tensor) -> int | tf.Tensor:
    """The axis in a vector of at most one; an empty vector means 0."""
    axes = dims.integers(axes)
    return sum(axes) if isinstance(axes, list) else tf.reduce_sum(axes)


describe("DynamicPartition", "ReverseSequence", moves=FIRST)
