"""Scatters into a dense tensor. An index that the op ignored gets no gradient."""

from typing import Any

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import is_wanted, rule
from tfgrads._core.dimensions import between, dimensions, is_one, product, reshape
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._rules.array.gather import index_policy, keep_rows

_ops = tf.raw_ops


@rule("ScatterNd")
def scatter(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    return [None, _at_indices(op, densify(g), op.inputs[0]), None]


@rule("TensorScatterAdd", "ScatterNdNonAliasingAdd")
def scatter_add(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    dense = densify(g)
    in_updates = _at_indices(op, dense, op.inputs[1]) if is_wanted(op, 2) else None
    return [dense if op.type.startswith("Tensor") else g, None, in_updates]


@rule("TensorScatterSub")
def scatter_subtract(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Honours `bad_indices_policy`."""
    in_tensor, _, in_updates = scatter_add(op, g)
    return [in_tensor, None, None if in_updates is None else -in_updates]


@rule("TensorScatterUpdate")
def scatter_update(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """An update that a duplicate index overwrote gets no gradient; honours the index policy."""
    _, indices, updates = op.inputs
    g, policy = densify(g), index_policy(op)
    in_tensor = in_updates = None
    if is_wanted(op, 0):
        zeros = tf.zeros_like(updates)
        in_tensor = _ops.TensorScatterUpdate(tensor=g, indices=indices, updates=zeros, **policy)
    if is_wanted(op, 2):
        in_updates = _without_overwritten(_at_indices(op, g, indices), indices, g, policy)
    return [in_tensor, None, in_updates]


@rule("TensorScatterMax", "TensorScatterMin")
def scatter_extreme(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Zeros absorb; ties are counted in float32 for half precision."""
    tensor, indices, updates = op.inputs
    out, g = op.outputs[0], widen(densify(g))
    kept = tf.cast(tf.equal(tensor, out), g.dtype)
    chosen = tf.cast(tf.equal(updates, _at_indices(op, out, indices)), g.dtype)
    ties = _ops.TensorScatterAdd(tensor=kept, indices=indices, updates=chosen, **index_policy(op))
    # An ignored index reads 0, which must count as one tie and not as a divisor of 0.
    ties_of_updates = _at_indices(op, ties - 1, indices) + 1
    in_tensor = times(kept / ties, g)
    in_updates = times(chosen / ties_of_updates, _at_indices(op, g, indices))
    return [narrow(in_tensor, out.dtype), None, narrow(in_updates, out.dtype)]


def _at_indices(op: tf.Operation, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return _ops.GatherNd(params=x, indices=indices, **index_policy(op))


def _without_overwritten(
    gathered: tf.Tensor, indices: tf.Tensor, target: tf.Tensor, policy: dict[str, Any]
) -> tf.Tensor:
    """Zero the updates that did not survive, which the same scatter of serial numbers reveals."""
    sizes, shape = dimensions(indices), dimensions(target)
    count, depth = product(sizes[:-1]), sizes[-1]
    if is_one(count):
        return gathered
    indices, serial = reshape(indices, [count, depth]), tf.range(count)
    blank = tf.zeros(between(shape, 0, depth), tf.int32)
    written = _ops.TensorScatterUpdate(tensor=blank, indices=indices, updates=serial, **policy)
    survived = tf.equal(_ops.GatherNd(params=written, indices=indices, **policy), serial)
    rows = reshape(gathered, [count, product(between(shape, depth, None))])
    return reshape(keep_rows(survived, rows), dimensions(gathered))
