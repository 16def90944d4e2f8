"""Extracting patches. The gradient adds each patch back where it came from."""

import dataclasses

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import Size, dimensions, product, reshape
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._rules.array.gather import add_along_axis


@dataclasses.dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis: tap t of patch p reads p·stride + t·rate − margin."""

    length: Size
    patches: Size
    taps: int
    stride: int
    rate: int
    margin: Size


@rule("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Unknown shapes, more than 2²⁴ pixels; half sums in float32; faster."""
    window, strides = op.get_attr("ksizes"), op.get_attr("strides")
    shape, counts = (_sizes(x, len(window)) for x in (op.inputs[0], op.outputs[0]))
    is_image = op.type == "ExtractImagePatches"
    rates = op.get_attr("rates") if is_image else [1] * len(window)

    def sweep(axis: int) -> Sweep:
        margin: Size = 0
        if tf.compat.as_str(op.get_attr("padding")) == "SAME":
            reach = (counts[axis] - 1) * strides[axis] + (window[axis] - 1) * rates[axis] + 1
            margin = _margin(reach - shape[axis], is_image)
        return Sweep(shape[axis], counts[axis], window[axis], strides[axis], rates[axis], margin)

    sweeps = [sweep(axis) for axis in range(1, len(window) - 1)]
    return [narrow(reshape(_fold(widen(densify(g)), shape[0], sweeps, shape[-1]), shape), g.dtype)]


def _sizes(x: tf.Tensor, rank: int) -> list[Size]:
    sizes = dimensions(x)
    return sizes if isinstance(sizes, list) else tf.unstack(sizes, rank)


def _margin(excess: Size, is_image: bool) -> Size:
    """Where windows fall short of the whole axis, the volume op centres them; the other not."""
    larger = max if isinstance(excess, int) else tf.maximum
    padding = larger(excess, 0) // 2
    return padding if is_image else padding - larger(-excess, 0) // 2


def _fold(g, batch, sweeps, channels):
    n = len(sweeps)
    ids, inside = 0, True
    for axis, s in enumerate(sweeps):
        at = tf.range(s.patches)[:, None] * s.stride + tf.range(s.taps) * s.rate - s.margin
        spread = [1] * (2 * n)
        spread[axis], spread[n + axis] = s.patches, s.taps
        at = tf.reshape(at, spread)
        ids, inside = ids * s.length + at, inside & (at >= 0) & (at < s.length)
    pixels = product([s.length for s in sweeps])
    return add_along_axis(g, tf.where(inside, ids, -1), [batch, pixels, channels], 1)
