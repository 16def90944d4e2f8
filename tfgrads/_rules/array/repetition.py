"""Ops that repeat their input. The gradient is a sum, kept in float32 for half precision."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import FIRST, HIGHEST_RANK, Stack, Step, may_be_compact, prefixed, vary_only
from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors import dimensions as dims
from tfgrads._core.tensors.broadcasting import accumulate, unbroadcast


def _stacked(step: Step, x: Any, sizes: Any) -> Any:
    """Broadcasting is put off where the shapes allow it."""
    shape = step.outputs[0].shape
    if not vary_only([x, sizes], [0]):
        return None
    values = x.of_rank(shape.rank, compact=may_be_compact(step))
    pairs = zip(values.shape[1:], shape, strict=True)
    if may_be_compact(step) and all(size in (1, full) for size, full in pairs):
        return Stack(values, shape, x.pick)
    if step.type == "Tile":
        return tf.tile(x.values, prefixed(1, sizes))
    if shape.rank == HIGHEST_RANK:
        return None
    return tf.broadcast_to(values, prefixed(x.count, tf.reshape(sizes, [-1])))


@formula("BroadcastTo", linear=FIRST, selects=True, uses_all=True, stacking=_stacked)
def broadcast_to(x: tf.Tensor) -> Partial:
    """Sums accumulate in float32 for half precision."""
    return lambda g: dims.shaped_like(unbroadcast(g, x, [g]), x)


@formula(
    "Fill",
    linear=slice(1, 2),
    selects=True,
    stacking=lambda step, sizes, x: _stacked(step, x, sizes),
)
def fill() -> Partials:
    """The sum accumulates in float32 for half precision."""
    return None, total


@formula("Tile", linear=FIRST, selects=True, uses_all=True, stacking=_stacked)
def tile(x: tf.Tensor, multiples: tf.Tensor) -> Partial:
    """Sums accumulate in float32 for half precision."""
    shape, multiples = dims.dimensions(x), dims.integers(multiples)
    # Each axis splits into two: which copy, and where in that copy.
    if isinstance(shape, list) and isinstance(multiples, list):
        split: list[dims.Size] = []
        copies = []
        for multiple, size in zip(multiples, shape, strict=True):
            if not dims.is_one(multiple):
                copies.append(len(split))
                split.append(multiple)
            split.append(size)
        return lambda g: accumulate(dims.reshape(g, split), copies) if copies else g
    pairs = tf.stack([tf.convert_to_tensor(v, tf.int32) for v in (multiples, shape)], axis=1)
    sizes, even = tf.reshape(pairs, [-1]), tf.range(0, tf.size(pairs), 2)
    return lambda g: dims.shaped_like(accumulate(tf.reshape(g, sizes), even), x)


def total(g: tf.Tensor) -> tf.Tensor:
    rank = g.shape.rank
    return accumulate(tf.reshape(g, [-1]), [0]) if not rank else accumulate(g, list(range(rank)))
