"""Pooling over windows of uneven widths (Graham, 2014), whose edges the forward op drew."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.dimensions import Size, sizes_of
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.array.indexing import take
from tfgrads._rules.nn.windows import first_maxima


@formula("FractionalAvgPool")
def average_pool(x: tf.Tensor, *, outs: list[tf.Tensor], overlapping: bool) -> Partial:
    """Works with unknown shapes."""
    return lambda g, *_: tf.raw_ops.FractionalAvgPoolGrad(
        orig_input_tensor_shape=tf.shape(x, tf.int64),
        out_backprop=g,
        row_pooling_sequence=outs[1],
        col_pooling_sequence=outs[2],
        overlapping=overlapping,
    )


@formula("FractionalAvgPoolGrad")
def average_pool_backward(
    _: tf.Tensor, g: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, *, overlapping: bool
) -> Partials:
    """Stock has no rule."""

    def means(v: tf.Tensor, axis: int, edges: tf.Tensor) -> tf.Tensor:
        coordinates, last = _windows(edges, sizes_of(v, 4)[axis], sizes_of(g, 4)[axis], overlapping)
        shape = tf.concat([tf.shape(coordinates), [1] * (3 - axis)], 0)
        inside = tf.reshape(coordinates <= last, shape)
        terms = keep_where(inside, tf.gather(v, tf.minimum(coordinates, last), axis=axis))
        return tf.reduce_sum(terms, axis + 1) / tf.reduce_sum(tf.cast(inside, v.dtype), 1)

    return None, lambda v: means(means(v, 1, rows), 2, columns)


@formula("FractionalMaxPoolGrad")
def max_pool_backward(
    x: tf.Tensor,
    y: tf.Tensor,
    _: tf.Tensor,
    rows: tf.Tensor,
    columns: tf.Tensor,
    *,
    overlapping: bool,
) -> Partials:
    """Stock has no rule."""
    sizes, counts = sizes_of(x, 4), sizes_of(y, 4)
    windows = {
        axis: tf.minimum(*_windows(edges, sizes[axis], counts[axis], overlapping))
        for axis, edges in ((1, rows), (2, columns))
    }
    return lambda _: tf.zeros_like(x), None, lambda v: take(v, first_maxima(x, sizes, windows))


def _windows(
    edges: tf.Tensor, size: Size, count: Size, overlapping: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Rows of coordinates as long as the widest window, and the last that belongs to each."""
    # A graph infers one edge too few, so this does not slice them.
    edges = tf.gather(tf.cast(edges, tf.int32), tf.range(count + 1))[:, None]
    first, last = edges[:-1], tf.minimum(edges[1:] - int(not overlapping), size - 1)
    return first + tf.range(tf.reduce_max(last - first) + 1), last
