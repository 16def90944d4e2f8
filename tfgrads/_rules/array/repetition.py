"""Ops that repeat their input. The gradient is a sum, kept in float32 for half precision."""

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient, accumulate, unbroadcast
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import Size, dimensions, integers, is_one, reshape, shaped_like
from tfgrads._core.sparse import densify


@rule("BroadcastTo")
def broadcast_to(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Sums accumulate in float32 for half precision."""
    x, g = op.inputs[0], densify(g)
    return [shaped_like(unbroadcast(g, x, [g]), x), None]


@rule("Fill")
def fill(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """The sum accumulates in float32 for half precision."""
    return [None, total(densify(g))]


@rule("Tile")
def tile(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Sums accumulate in float32 for half precision."""
    x, g = op.inputs[0], densify(g)
    shape, multiples = dimensions(x), integers(op.inputs[1])
    # Each axis splits into two: which copy, and where in that copy.
    if isinstance(shape, list) and isinstance(multiples, list):
        split: list[Size] = []
        copies = []
        for multiple, size in zip(multiples, shape, strict=True):
            if not is_one(multiple):
                copies.append(len(split))
                split.append(multiple)
            split.append(size)
        return [accumulate(reshape(g, split), copies) if copies else g, None]
    pairs = tf.stack([tf.convert_to_tensor(v, tf.int32) for v in (multiples, shape)], axis=1)
    split = tf.reshape(pairs, [-1])
    return [shaped_like(accumulate(tf.reshape(g, split), tf.range(0, tf.size(split), 2)), x), None]


def total(g: tf.Tensor) -> tf.Tensor:
    return accumulate(tf.reshape(g, [-1]), [0])
