"""The adjoint of `crop_and_resize`, as one sparse product.

The CPU's own kernel adds boxes from several threads, and loses terms where they overlap.
"""

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.placement import is_on_cpu
from tfgrads._core.tensors.precision import cast
from tfgrads._rules.image.sampling import as_float, sizes

_ops = tf.raw_ops


def kernel_may_race(g: tf.Tensor, owners: tf.Tensor) -> bool:
    known = tf.get_static_value(owners)
    share_an_image = known is None or len(np.unique(known)) < len(known)
    return share_an_image and owners.shape != [1] and is_on_cpu(g)


def spread(
    g: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor, shape: tf.Tensor, method: str
) -> tf.Tensor:
    return (_traced if tf.executing_eagerly() else _spread)(g, boxes, owners, shape, method)


def _spread(
    g: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor, shape: tf.Tensor, method: str
) -> tf.Tensor:
    batch, height, width, _ = tf.unstack(tf.cast(shape, tf.int64), 4)
    count, new_height, new_width, channels = sizes(g)
    rows, down = _taps(boxes[:, 0], boxes[:, 2], height, new_height, method)
    columns, across = _taps(boxes[:, 1], boxes[:, 3], width, new_width, method)
    # What lies outside the image goes to one more pixel.
    outside, taps = batch * height * width, 1 if method == "nearest" else 2
    rows = tf.where(
        rows < 0, outside, (tf.cast(owners, tf.int64)[:, None, None] * height + rows) * width
    )
    columns = tf.where(columns < 0, outside, columns)
    by_row = lambda x: tf.repeat(x, taps, -1)[:, :, None]
    by_column = lambda x: tf.tile(x, [1, 1, taps])[:, None]
    pixels = tf.reshape(tf.minimum(by_row(rows) + by_column(columns), outside), [-1])
    flat = tf.reshape(g, [count * new_height * new_width, channels])
    matrix = _ops.SparseTensorToCSRSparseMatrix(
        indices=tf.stack([tf.range(tf.size(pixels, tf.int64)) // taps**2, pixels], 1),
        values=cast(tf.reshape(by_row(down) * by_column(across), [-1]), g.dtype),
        dense_shape=[tf.shape(flat, tf.int64)[0], outside + 1],
    )
    return tf.reshape(_ops.SparseMatrixMatMul(a=matrix, b=flat, transpose_a=True)[:-1], shape)


def _taps(
    start: tf.Tensor, stop: tf.Tensor, length: tf.Tensor, count: tf.Tensor, method: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Along one axis, the pixels of each box's samples and their weights. Pixel −1 is outside.

    The forward kernel finds them on a ruler, and so rounds as it did on the image.
    """
    ruler, zeros = tf.reshape(as_float(tf.range(length)), [1, -1, 1, 1]), tf.zeros_like(start)
    ends = tf.stack([start, zeros, stop, zeros], 1)
    at = tf.image.crop_and_resize(ruler, ends, tf.cast(zeros, tf.int32), [count, 1], method, -1)
    at = at[..., 0]
    low = tf.floor(at)
    if method == "nearest":
        return tf.cast(low, tf.int64), tf.ones_like(at)
    pixels = tf.cast(tf.concat([low, tf.math.ceil(at)], -1), tf.int64)
    return pixels, tf.concat([1 - (at - low), at - low], -1)


_traced = tf.function(_spread, autograph=False, reduce_retracing=True)
