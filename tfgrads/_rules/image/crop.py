"""Crops: boxes that are resized, and glimpses."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.primitives.linear import Map
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, Partials, formula, shared
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.dimensions import Size
from tfgrads._core.tensors.precision import cast
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import densify
from tfgrads._rules.image import crop_adjoint
from tfgrads._rules.image.sampling import as_float, sampling_pair, sizes, spread_pixels

_ops = tf.raw_ops


@formula("CropAndResize")
def crop_and_resize(
    images: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor, *, method: str
) -> Partials:
    """Overlapping boxes lose no term; any order and mode; 0 in the boxes for `nearest`."""

    def by_images(g: tf.Tensor) -> tf.Tensor:
        _, backward = _maps(method, tf.float64 if images.dtype == tf.float64 else tf.float32)
        return cast(backward(g, boxes, owners, *_shapes(images, g)), images.dtype)

    by_boxes = lambda g: _by_boxes(method, images, g, boxes, owners)
    return by_images if images.dtype.is_floating else None, by_boxes


@formula("CropAndResizeGradImage")
def crop_backward(
    grads: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor, *, method: str
) -> Partials:
    """Stock has no rule."""
    return (
        lambda g: _maps(method, g.dtype)[0](g, boxes, owners, *_shapes(g, grads)),
        lambda g: _by_boxes(method, g, grads, boxes, owners),
    )


@formula("CropAndResizeGradBoxes")
def boxes_backward(*inputs: tf.Tensor) -> Partials:
    """Stock has no rule."""
    gradients = shared(lambda g: _boxes_pullback(inputs, [g]))
    return [lambda g, i=i: gradients(g)[i] for i in range(3)]


def _shapes(images: tf.Tensor, crops: tf.Tensor) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(s, tf.int32) for s in (sizes(images), sizes(crops)[1:3])]


@functools.cache
def _maps(method: str, dtype: tf.DType) -> tuple[Map, Map]:
    def apply(images: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
        boxes, owners, _, size = settings
        return _ops.CropAndResize(
            image=images, boxes=boxes, box_ind=owners, crop_size=size, method=method
        )

    def adjoint(g: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
        boxes, owners, shape, _ = settings
        if crop_adjoint.kernel_may_race(g, owners):
            return crop_adjoint.spread(cast(g, dtype), boxes, owners, shape, method)
        return _ops.CropAndResizeGradImage(
            grads=g, boxes=boxes, box_ind=owners, image_size=shape, T=dtype, method=method
        )

    def by_geometry(images: tf.Tensor, g: tf.Tensor, *settings: tf.Tensor) -> list[Any]:
        return [_by_boxes(method, images, g, *settings[:2]), None, None, None]

    return sampling_pair(apply, adjoint, by_geometry)


def _by_boxes(method: str, images: tf.Tensor, g: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
    boxes, owners = settings
    if method == "nearest":
        return tf.zeros_like(boxes)

    def kernel(g: tf.Tensor, images: tf.Tensor, boxes: tf.Tensor, owners: tf.Tensor) -> Tensors:
        return [_ops.CropAndResizeGradBoxes(grads=g, image=images, boxes=boxes, box_ind=owners)]

    return attach(kernel, [g, images, boxes, owners], _boxes_pullback)[0]


def _boxes_pullback(inputs: Tensors, upstream: Tensors) -> list[Any]:
    """The gradients of the boxes' gradient: the crops' motion, as the boxes move by `upstream`."""
    grads, images, boxes, owners = inputs
    (_, height, width, channels), (_, new_height, new_width, _) = sizes(images), sizes(grads)
    corners, moves = (tf.split(x, 4, 1) for x in (boxes, densify(upstream[0])))
    y = _AxisSamples(corners[::2], moves[::2], height, new_height)
    x = _AxisSamples(corners[1::2], moves[1::2], width, new_width)
    # Two leading axes of size 2 run over the four pixels around each sample.
    down = lambda pair: pair[:, None, :, :, None]
    across = lambda pair: pair[None, :, :, None, :]
    pixels = (owners[:, None, None] * height + down(y.pixels)) * width + across(x.pixels)
    values = tf.gather_nd(tf.reshape(cast(images, tf.float32), [-1, channels]), pixels[..., None])
    weights = down(y.rates) * across(x.weights) + down(y.weights) * across(x.rates)
    twist = values[1, 1] - values[1, 0] - values[0, 1] + values[0, 0]
    twist = tf.reduce_sum(times(twist, grads), -1)
    top, bottom = y.to_ends(tf.reduce_sum(times(x.rates[1][:, None, :], twist), 2))
    left, right = x.to_ends(tf.reduce_sum(times(y.rates[1][:, :, None], twist), 1))
    by_images = spread_pixels(times(weights[..., None], grads), pixels, images)
    return [
        tf.reduce_sum(times(values, weights[..., None]), [0, 1]),
        cast(by_images, images.dtype) if images.dtype.is_floating else None,
        tf.stack([top, left, bottom, right], 1),
        None,
    ]


class _AxisSamples:
    """Along one axis: the two pixels of each sample, their weights, and how fast those change.

    Each is [2, boxes, samples]. As in the kernel, a sample on a pixel's centre reads it twice.
    """

    def __init__(self, ends: Tensors, moves: Tensors, size: Size, count: Size) -> None:
        (start, stop), last, gaps = ends, as_float(size - 1), as_float(count - 1)
        steps = as_float(tf.range(count))
        at = start * last + steps * ((stop - start) * last / tf.maximum(gaps, 1))
        at = tf.where(gaps > 0, at, (start + stop) / 2 * last)
        self._is_inside = (at >= 0) & (at <= last)
        along = keep_where(gaps > 0, steps / tf.maximum(gaps, 1), 0.5)
        self._slopes = last * (1 - along), last * along
        at = keep_where(self._is_inside, at)
        low, high = tf.floor(tf.stop_gradient(at)), tf.math.ceil(tf.stop_gradient(at))
        rate = moves[0] * self._slopes[0] + moves[1] * self._slopes[1]
        self.pixels = tf.cast(tf.stack([low, high]), tf.int32)
        self.weights = keep_where(self._is_inside, tf.stack([1 - (at - low), at - low]))
        self.rates = keep_where(self._is_inside, tf.stack([-rate, rate]))

    def to_ends(self, g: tf.Tensor) -> Tensors:
        """The gradients of the boxes' two edges, from that of the samples' places."""
        return [tf.reduce_sum(keep_where(self._is_inside, g) * slope, 1) for slope in self._slopes]


@withheld_formula("ExtractGlimpse", "ExtractGlimpseV2")
def glimpse(
    images: tf.Tensor,
    size: tf.Tensor,
    offsets: tf.Tensor,
    *,
    op_type: str,
    centered: bool,
    normalized: bool,
) -> Partial:
    """Stock has no gradient. The noise outside the image counts as a constant."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        # Run the op on each pixel's row and column, counted from 1, to see which pixels it takes.
        batch, height, width, _ = sizes(images)
        grid = tf.stack(tf.meshgrid(tf.range(height), tf.range(width), indexing="ij"), -1)
        seen = getattr(_ops, op_type)(
            input=tf.tile(as_float(grid + 1)[None], [batch, 1, 1, 1]),
            size=size,
            offsets=tf.stop_gradient(offsets),
            centered=centered,
            normalized=normalized,
            uniform_noise=False,
            noise="zero",
        )
        row, column = tf.unstack(tf.cast(seen, tf.int32) - 1, 2, -1)
        pixels = (tf.range(batch)[:, None, None] * height + row) * width + column
        return spread_pixels(g, keep_where(row >= 0, pixels, -1), images)

    return partial
