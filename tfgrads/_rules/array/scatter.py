"""Scatters into a dense tensor. An index that the op ignored gets no gradient."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import (
    Site,
    Step,
    Wiring,
    aligned,
    by_slices,
    count_of,
    no_pole,
    prefixed,
    repeated,
    sums,
    vary_only,
)
from tfgrads._core.rules.absorbing import times_mask
from tfgrads._core.rules.declare import is_wanted, rule
from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.dimensions import (
    Dimensions,
    Size,
    are_known,
    between,
    dimensions,
    is_one,
    product,
    reshape,
    stretched,
)
from tfgrads._core.tensors.placement import computed_once, is_compiling
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import densify
from tfgrads._rules.array.indexing import (
    are_plainly_distinct,
    index_policy,
    keep_rows,
    with_row_index,
)

_ops = tf.raw_ops
# Hashing one index costs about as much as numbering this many slots.
_SLOTS_PER_HASH = 32


def _stacked(step: Step, *operands: Any) -> list[tf.Tensor] | None:
    place, count = int(step.type != "ScatterNd"), count_of(operands)
    # These kernels read a vector of indices as a column.
    indices = with_row_index(operands[place], count) if operands[place].shape.rank > 1 else None
    if indices is None or not (place or vary_only(operands, [0, 1])):
        return None
    updates = repeated(operands[place + 1], count)
    if place:
        return step.run([repeated(operands[0], count), indices, updates])
    return step.run([indices, updates, prefixed(count, operands[2])])


def _scattered(site: Site) -> Wiring:
    if site.place == 0:
        return aligned(site)
    indices, shape = site.known(site.place - 1), site.shape_of(site.place - 1)
    depth = shape[-1] if len(shape) > 1 else 1
    if indices is None or not (depth and all(site.shape)):
        return by_slices(site, None, depth=depth)
    indices, sizes = indices.reshape(-1, depth), site.shape[:depth]
    slots = np.ravel_multi_index(tuple(indices.T), sizes, mode="clip")
    is_inside = ((indices >= 0) & (indices < sizes)).all(1)
    return by_slices(site, np.where(is_inside, slots, -1), depth=depth)


@rule("ScatterNd", linear=slice(1, 2), bounds=sums, stacking=_stacked, reads=_scattered)
def scatter(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    return [None, _at_indices(op, densify(g), op.inputs[0]), None]


@rule(
    "TensorScatterAdd",
    "ScatterNdNonAliasingAdd",
    linear=slice(0, 3, 2),
    bounds=sums,
    stacking=_stacked,
    reads=_scattered,
)
def scatter_add(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    dense = densify(g)
    in_updates = _at_indices(op, dense, op.inputs[1]) if is_wanted(op, 2) else None
    return [dense if op.type.startswith("Tensor") else g, None, in_updates]


@rule(
    "TensorScatterSub", linear=slice(0, 3, 2), bounds=no_pole, stacking=_stacked, reads=_scattered
)
def scatter_subtract(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    in_tensor, _, in_updates = scatter_add(op, g)
    return [in_tensor, None, None if in_updates is None else -in_updates]


@rule(
    "TensorScatterUpdate", selects=True, stacking=_stacked, moves=slice(0, 3, 2), reads=_scattered
)
def scatter_update(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """An update that a duplicate index overwrote gets no gradient; honours the index policy."""
    _, indices, updates = op.inputs
    g = densify(g)
    sizes, shape = dimensions(indices), dimensions(g)
    count, depth = product(sizes[:-1]), sizes[-1]
    indexed, width = between(shape, 0, depth), product(between(shape, depth, None))
    in_updates = _at_indices(op, g, indices) if is_wanted(op, 2) else None
    untouched = None
    if in_updates is not None and not is_one(count) and not are_plainly_distinct(indices, depth):
        survived, untouched = _last_writes(op, reshape(indices, [count, depth]), count, indexed)
        rows = keep_rows(survived, reshape(in_updates, [count, width]))
        in_updates = reshape(rows, dimensions(updates))
    if not is_wanted(op, 0):
        return [None, None, in_updates]
    if untouched is not None and is_one(width):  # Far cheaper than scattering single numbers.
        return [keep_rows(reshape(untouched, shape), g), None, in_updates]
    erase = {"indices": indices, "updates": tf.zeros_like(updates), **index_policy(op)}
    return [_ops.TensorScatterUpdate(tensor=g, **erase), None, in_updates]


@rule("TensorScatterMax", "TensorScatterMin", selects=True, stacking=_stacked, reads=_scattered)
def scatter_extreme(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Zeros absorb; ties are counted in float32 for half precision."""
    tensor, indices, updates = op.inputs
    tensor, updates = computed_once(tensor), computed_once(updates)
    out, g = op.outputs[0], stretched(widen(densify(g)), tensor)
    kept = tf.cast(tf.equal(tensor, out), g.dtype)
    chosen = tf.cast(tf.equal(updates, _at_indices(op, out, indices)), g.dtype)
    ties = _ops.TensorScatterAdd(tensor=kept, indices=indices, updates=chosen, **index_policy(op))
    # An ignored index reads 0, which must count as one tie and not as a divisor of 0.
    ties_of_updates = _at_indices(op, ties - 1, indices) + 1
    in_tensor = times_mask(kept / ties, g)
    in_updates = times_mask(chosen / ties_of_updates, _at_indices(op, g, indices))
    return [narrow(in_tensor, out.dtype), None, narrow(in_updates, out.dtype)]


def _at_indices(op: tf.Operation, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return _ops.GatherNd(params=x, indices=indices, **index_policy(op))


def _last_writes(
    op: tf.Operation, indices: tf.Tensor, count: Size, indexed: Dimensions
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Which updates no later one replaced and, if it comes free, which slots none reached."""
    slots, serial = product(indexed), tf.range(count)
    is_hashed = are_known(count, slots) and count * _SLOTS_PER_HASH < slots and not is_compiling()
    if is_hashed:
        slot, slots = _ops.Unique(x=_keys(indices, indexed)).idx, count
    else:  # Slots count from 1, because an ignored index reads 0.
        slot = _at_indices(op, reshape(tf.range(1, slots + 1), indexed), indices)
    last = _ops.UnsortedSegmentMax(data=serial, segment_ids=slot, num_segments=slots + 1)
    return tf.equal(tf.gather(last, slot), serial), None if is_hashed else last[1:] < 0


def _keys(indices: tf.Tensor, indexed: list[int]) -> tf.Tensor:
    """A number for each index, which no valid index shares with a different one."""
    key = 0
    for column, size in zip(tf.unstack(tf.cast(indices, tf.int64), axis=1), indexed, strict=True):
        key = key * (size + 2) + tf.clip_by_value(column, -1, size)
    return key
