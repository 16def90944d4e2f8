"""Resizes to a whole number of pixels. The gradient of each backward kernel is the resize."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import FIRST, Site, Wiring, describe, over_examples, sums
from tfgrads._core.primitives.linear import linear_pair
from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.dimensions import Size
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import cast, narrow, widen
from tfgrads._rules.image.sampling import Taps, as_float, extent, sizes, spread_taps

_ops = tf.raw_ops
Alignment = dict[str, bool]


def _alignment(align_corners: bool, half_pixel_centers: bool) -> Alignment:
    return {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}


def _interpolate(x: tf.Tensor, _: Any, resized: Any, op_type: str, how: Alignment) -> tf.Tensor:
    return getattr(_ops, op_type)(images=x, size=resized, **how)


def _spread(g: tf.Tensor, images: tf.Tensor, _: Any, op_type: str, how: Alignment) -> tf.Tensor:
    """The kernels read only the images' shape and dtype, and XLA's is wrong in float64."""
    if images.dtype != tf.float32 and not (images.dtype == tf.float64 and tf.executing_eagerly()):
        images = tf.fill(sizes(images), tf.constant(0, tf.float32))
    return getattr(_ops, f"{op_type}Grad")(grads=g, original_image=images, **how)


_interpolated, _interpolation_adjoint = linear_pair(_interpolate, _spread)


@formula("ResizeBilinear", "ResizeBicubic")
def interpolate(
    images: tf.Tensor, *, op_type: str, align_corners: bool, half_pixel_centers: bool
) -> Partials:
    """Higher orders and forward mode; float64 under XLA; bicubic in half precision."""
    how = _alignment(align_corners, half_pixel_centers)
    adjoint = lambda g: _interpolation_adjoint(g, images, extent(g), op_type, how)
    partial = lambda g: cast(adjoint(cast(g, tf.float32)), images.dtype)
    return [partial if images.dtype.is_floating else None]


@withheld_formula("ResizeBilinearGrad", "ResizeBicubicGrad")
def interpolation_backward(
    grads: tf.Tensor,
    images: tf.Tensor,
    *,
    op_type: str,
    align_corners: bool,
    half_pixel_centers: bool,
) -> Partial:
    """Stock has no rule, or drops the gradient."""
    forward, how = op_type.removesuffix("Grad"), _alignment(align_corners, half_pixel_centers)
    return lambda g: _interpolated(cast(g, tf.float32), images, extent(grads), forward, how)


def _pick(x: tf.Tensor, _: Any, resized: Any, how: Alignment) -> tf.Tensor:
    return _ops.ResizeNearestNeighbor(images=x, size=resized, **how)


def _add_up(g: tf.Tensor, original: Any, resized: Any, how: Alignment) -> tf.Tensor:
    if not is_compiling():
        return narrow(_ops.ResizeNearestNeighborGrad(grads=widen(g), size=original, **how), g.dtype)

    def taps(size: Size, new_size: Size) -> Taps:
        """XLA lacks the backward kernel. Resizing the pixels' numbers shows which are picked."""
        numbers = tf.reshape(as_float(tf.range(size)), [1, size, 1, 1])
        return Taps(tf.cast(_pick(numbers, None, [new_size, 1], how)[0, :, 0, 0], tf.int32))

    rows, columns = (taps(original[axis], resized[axis]) for axis in range(2))
    return narrow(spread_taps(widen(g), rows, columns, original[0], original[1]), g.dtype)


_picked, _added_up = linear_pair(_pick, _add_up)


@formula("ResizeNearestNeighbor")
def nearest(images: tf.Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Partial:
    """Higher orders, forward mode and XLA; half sums in float32."""
    how = _alignment(align_corners, half_pixel_centers)
    return lambda g: _added_up(g, extent(images), extent(g), how)


@formula("ResizeNearestNeighborGrad")
def nearest_backward(grads: tf.Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Partial:
    """Stock has no rule."""
    how = _alignment(align_corners, half_pixel_centers)
    return lambda g: _picked(g, extent(g), extent(grads), how)


@formula("ResizeArea")
def area(images: tf.Tensor, *, align_corners: bool) -> Partials:
    """Stock has no rule."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        original, resized = sizes(images)[1:3], sizes(g)[1:3]
        taps = (_overlaps(n, m, align_corners) for n, m in zip(original, resized, strict=True))
        return cast(spread_taps(g, *taps, *original), images.dtype)

    return [partial if images.dtype.is_floating else None]


def _axis_by_axis(site: Site) -> Wiring:
    """A resize treats the two axes apart, so what it makes of unit vectors shows its taps."""
    name = site.step.type.removesuffix("Grad")
    is_gradient, step = name != site.step.type, dataclasses.replace(site.step, type=name)
    original, resized = (
        (site.results, site.sources) if is_gradient else (site.sources, site.results)
    )
    for axis in (1, 2):
        units = np.eye(original.shape[axis], dtype=np.float32)[:, :, None, None]
        [weights] = step.run([units, [resized.shape[axis], 1]])
        pixels, outputs = np.asarray(weights)[:, :, 0, 0].nonzero()
        original, resized = original.take(pixels, axis), resized.take(outputs, axis)
    return Wiring.of_pairs(original, resized) if is_gradient else Wiring.of_pairs(resized, original)


_RESIZING: dict[str, Any] = {"linear": FIRST, "stacking": over_examples(0), "reads": _axis_by_axis}
describe(
    "ResizeBilinear", "ResizeNearestNeighbor", "ResizeNearestNeighborGrad", bounds=sums, **_RESIZING
)
describe("ResizeBicubic", "ResizeArea", **_RESIZING)
describe(
    "ResizeBilinearGrad",
    linear=FIRST,
    bounds=sums,
    stacking=over_examples(0, 1),
    reads=_axis_by_axis,
)
describe("ResizeBicubicGrad", linear=FIRST, stacking=over_examples(0, 1))


def _overlaps(size: Size, new_size: Size, align_corners: bool) -> Taps:
    """The share of each output's interval that each pixel covers. The last pixel repeats."""
    inset = as_float(tf.minimum(size, new_size) > 1) if align_corners else 0
    length = (as_float(size) - inset) / (as_float(new_size) - inset)
    edges = as_float(tf.range(new_size + 1))[:, None] * length
    start, stop = edges[:-1], edges[1:]
    pixels = tf.floor(start) + as_float(tf.range(tf.cast(tf.math.ceil(length), tf.int32) + 1))
    overlap = tf.nn.relu(tf.minimum(stop, pixels + 1) - tf.maximum(start, pixels))
    return Taps(tf.minimum(tf.cast(pixels, tf.int32), size - 1), overlap / length)
