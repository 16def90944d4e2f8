"""Resampling through a filter, which `tf.image.resize` uses for all but the simplest methods."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.linear import Map
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.tensors.dimensions import Size
from tfgrads._core.tensors.precision import cast
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.image.filters import FILTERS
from tfgrads._rules.image.sampling import as_float, sampling_pair, sizes

_ops = tf.raw_ops
# The op's kernel leaves an output at 0 if its weights add up to less than this.
_LEAST_TOTAL = 1000 * 2.0**-126


@formula("ScaleAndTranslate")
def scale_and_translate(
    images: tf.Tensor,
    _: None,
    scale: tf.Tensor,
    translation: tf.Tensor,
    *,
    kernel_type: str,
    antialias: bool,
) -> Partials:
    """Gradients in the scale and translation; any order, forward mode and every float dtype."""
    backward, by_geometry = _maps(kernel_type, antialias)[1:]
    geometry = shared(lambda g: by_geometry(images, g, scale, translation))

    def by_images(g: tf.Tensor) -> tf.Tensor | None:
        if not images.dtype.is_floating:
            return None
        resized = tf.convert_to_tensor(sizes(g)[1:3], tf.int32)
        original = tf.stop_gradient(cast(images, tf.float32))
        return cast(backward(g, scale, translation, original, resized), images.dtype)

    return by_images, None, lambda g: geometry(g)[0], lambda g: geometry(g)[1]


@formula("ScaleAndTranslateGrad")
def scale_and_translate_backward(
    grads: tf.Tensor,
    images: tf.Tensor,
    scale: tf.Tensor,
    translation: tf.Tensor,
    *,
    kernel_type: str,
    antialias: bool,
) -> Partials:
    """Stock has no rule."""
    forward, _, by_geometry = _maps(kernel_type, antialias)
    geometry = shared(lambda g: by_geometry(g, grads, scale, translation))
    resized = tf.convert_to_tensor(sizes(grads)[1:3], tf.int32)
    by_grads = lambda g: forward(g, scale, translation, tf.stop_gradient(images), resized)
    return by_grads, None, lambda g: geometry(g)[0], lambda g: geometry(g)[1]


@functools.cache
def _maps(kernel_type: str, antialias: bool) -> tuple[Map, Map, Map]:
    """The resampling, its adjoint, and the gradients in its geometry."""
    how = {"kernel_type": kernel_type, "antialias": antialias}

    def apply(x: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
        scale, translation, _, size = settings
        return _ops.ScaleAndTranslate(
            images=x, size=size, scale=scale, translation=translation, **how
        )

    def adjoint(g: tf.Tensor, *settings: tf.Tensor) -> tf.Tensor:
        scale, translation, images, _ = settings
        return _ops.ScaleAndTranslateGrad(
            grads=g, original_image=images, scale=scale, translation=translation, **how
        )

    def by_geometry(images: tf.Tensor, g: tf.Tensor, *settings: tf.Tensor) -> list[Any]:
        x, gradients = cast(images, tf.float32), []
        geometry = (tf.unstack(s, 2) for s in settings[:2])
        axes = zip(sizes(x)[1:3], sizes(g)[1:3], *geometry, strict=True)
        rows, columns = (_taps(kernel_type, antialias, *axis) for axis in axes)
        for (sources, _, slopes), (others, weights, _), order in (
            (rows, columns, [2, 1, 0, 3]),
            (columns, rows, [1, 2, 0, 3]),
        ):
            # Resample only the other axis, then find the gradient in each of this axis's weights.
            half = tf.gather_nd(tf.transpose(x, order), others[..., None])
            half = tf.reduce_sum(times(half, weights[:, :, None, None, None]), 1)
            read = tf.gather_nd(tf.transpose(half, [1, 0, 2, 3]), sources[..., None])
            upstream = tf.transpose(g, [order[1], order[0], 0, 3])[:, None]
            by_taps = tf.reduce_sum(times(read, upstream), [2, 3, 4])
            gradients.append(tf.reduce_sum(times(slopes, by_taps), [1, 2]))
        return [*tf.unstack(tf.stack(gradients, 1), 2), None, None]

    return *sampling_pair(apply, adjoint, by_geometry), by_geometry


def _taps(
    kind: str, antialias: bool, size: Size, new_size: Size, scale: tf.Tensor, translation: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each sample's pixels, their weights, and the weights' slopes in the scale and translation.

    The weights are the filter's, normalized over the pixels that exist.
    """
    radius, weight = FILTERS[kind.lower()]
    step, extent = tf.math.reciprocal(scale), as_float(size)
    is_stretched = (step > 1) & antialias
    stretch = keep_where(is_stretched, step, 1)
    samples = (as_float(tf.range(new_size))[:, None] + 0.5) * step - step * translation
    reach = tf.stop_gradient(stretch) * radius
    count = tf.cast(tf.minimum(2 * tf.math.ceil(reach) + 1, extent), tf.int32)
    first = tf.nn.relu(tf.math.ceil(tf.stop_gradient(samples) - reach - 0.5))
    pixels = first + as_float(tf.range(count))
    offsets = (pixels + 0.5 - samples) / stretch
    exists = (pixels < extent) & (samples >= 0) & (samples <= extent)
    weights, slopes = (keep_where(exists, part) for part in weight(offsets))
    total = tf.reduce_sum(weights, 1, keepdims=True)
    total = keep_where(tf.abs(total) >= _LEAST_TOTAL, total, 1)
    weights, slopes = weights / total, slopes * step / total
    by_scale = samples / stretch + keep_where(is_stretched, offsets)
    slopes = tf.stack([slopes * by_scale, slopes / stretch])
    slopes -= weights * tf.reduce_sum(slopes, 2, keepdims=True)
    return tf.cast(tf.minimum(pixels, extent - 1), tf.int32), weights, slopes
