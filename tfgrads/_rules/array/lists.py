"""The lists behind a traced `tf.TensorArray`, where an index occurs twice.

Stock's rules take a gather and a scatter for each other's transpose. But the transpose of a gather
adds, and a scatter keeps only the last row that it writes to a place.
"""

from typing import Any

import tensorflow as tf

from tfgrads._core.rules.declare import rule
from tfgrads._core.tensors.broadcasting import Gradient
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.sparse import densify
from tfgrads._internals import stock_rule, vectorize_batch_first
from tfgrads._rules.array.indexing import add_along_axis, are_plainly_distinct, keep_rows

# For each scatter, which of its inputs holds the rows. The indices follow them.
_ROWS = {"TensorListScatter": 0, "TensorListScatterV2": 0, "TensorListScatterIntoExistingList": 1}
_STOCK = {name: stock_rule(name) for name in ("TensorListGather", *_ROWS)}


@rule("TensorListGather")
def gather(op: tf.Operation, g: Gradient) -> Any:
    """An element that is gathered twice gets the sum of both gradients."""
    indices, g = op.inputs[1], densify(g)
    if _may_repeat(indices, g):
        g = shaped_like(add_along_axis(g, _last_occurrences(indices), dimensions(g), 0), g)
    return _STOCK[op.type](op, g)


@rule(*_ROWS)
def scatter(op: tf.Operation, g: tf.Tensor) -> Any:
    """A row that a duplicate index overwrote gets no gradient; right in `tape.jacobian`."""
    gradients, place = list(_STOCK[op.type](op, g)), _ROWS[op.type]
    indices = op.inputs[place + 1]
    vectorize_batch_first(gradients[place])
    if _may_repeat(indices, gradients[place]):
        survived = tf.equal(_last_occurrences(indices), tf.range(tf.size(indices)))
        gradients[place] = keep_rows(survived, gradients[place])
    return gradients


def _may_repeat(indices: tf.Tensor, rows: tf.Tensor) -> bool:
    """Ragged elements are variants, which no kernel adds or selects by row."""
    return rows.dtype != tf.variant and not are_plainly_distinct(indices, depth=1)


def _last_occurrences(indices: tf.Tensor) -> tf.Tensor:
    """For each index, the last position at which it stands."""
    indices = tf.reshape(indices, [-1])
    slots = tf.maximum(tf.reduce_max(indices), 0) + 1
    return tf.gather(
        tf.math.unsorted_segment_max(tf.range(tf.size(indices)), indices, slots), indices
    )
