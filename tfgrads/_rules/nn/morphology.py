"""Grayscale dilation, the maximum of x + filter over a window. Erosion is made of it."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partials, formula
from tfgrads._core.tensors.dimensions import reshape, shaped_like, sizes_of
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.array.indexing import take
from tfgrads._rules.nn.windows import Axis, padding_before


@formula("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_backward(
    x: tf.Tensor,
    w: tf.Tensor,
    g: tf.Tensor,
    *,
    op_type: str,
    strides: list[int],
    rates: list[int],
    padding: str,
) -> Partials:
    """Stock has no rule."""
    sizes, taps, counts = sizes_of(x, 4), sizes_of(w, 3), sizes_of(g, 4)
    batch, height, width, channels = sizes

    def coordinates(axis: int) -> tf.Tensor:
        size, count, stride, rate = sizes[axis], taps[axis - 1], strides[axis], rates[axis]
        before = padding_before(size, (count - 1) * rate + 1, stride, padding)
        return Axis(size, counts[axis], count, stride, before).coordinates(rate)

    rows, columns = coordinates(1)[:, None, :, None], coordinates(2)[None, :, None, :]
    by_window = [counts[1] * counts[2], taps[0] * taps[1]]
    inside = reshape((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width), by_window)
    pixels = keep_where(inside, reshape(rows * width + columns, by_window))
    patches = tf.gather(
        reshape(tf.stop_gradient(x), [batch, height * width, channels]), pixels, axis=1
    )
    sums = patches + reshape(tf.stop_gradient(w), [by_window[1], channels])
    best = tf.argmax(keep_where(inside[..., None], sums, x.dtype.min), 2, tf.int32)
    if op_type == "Dilation2DBackpropInput":
        best = take(pixels, tf.range(by_window[0])[:, None] * by_window[1] + best)
        best += tf.range(batch)[:, None, None] * (height * width)
    positions = reshape(best * channels + tf.range(channels), counts)
    return (
        lambda _: tf.zeros_like(x),
        lambda _: tf.zeros_like(w),
        lambda v: shaped_like(take(v, positions), g),
    )
