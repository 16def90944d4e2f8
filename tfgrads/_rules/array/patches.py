"""Extracting patches. The gradient adds each patch back where it came from."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.bounds import sums
from tfgrads._core.ops.records import FIRST, describe
from tfgrads._core.ops.stack import moved, vary_only
from tfgrads._core.ops.stacking import on_batches, over_examples, stacks
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import (
    Size,
    are_known,
    dimensions,
    product,
    reshape,
    sizes_of,
    swap_middle_axes,
)
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._rules.array.indexing import add_along_axis

_ops = tf.raw_ops
# On a CPU, a sparse product adds rows several times as fast as a segment sum if they have one
# of these widths: wider ones take a slower kernel, and narrower ones cost more to index.
_FAST_WIDTHS = range(31, 7, -1)
_FEWEST_TERMS_TO_MULTIPLY = 10_000


@dataclasses.dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis: tap t of patch p reads p·stride + t·rate − margin."""

    length: Size
    patches: Size
    taps: int
    stride: int
    rate: int
    margin: Size

    @classmethod
    def of(cls, length: Size, taps: int, stride: int, rate: int, padding: str) -> "Sweep":
        """`padding` is an op's, or CENTRED, which is SAME that also centres too short a sweep."""
        span = (taps - 1) * rate + 1
        larger = max if are_known(length) else tf.maximum
        if padding == "VALID":
            return cls(length, larger((length - span + stride) // stride, 0), taps, stride, rate, 0)
        patches = (length + stride - 1) // stride
        excess = (patches - 1) * stride + span - length
        margin = larger(excess, 0) // 2
        if padding == "CENTRED":
            margin -= larger(-excess, 0) // 2
        return cls(length, patches, taps, stride, rate, margin)


@formula("ExtractImagePatches", linear=FIRST, stacking=over_examples(0), moves=FIRST)
def patches(
    x: tf.Tensor, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Partial:
    """Right for unknown shapes and past 2²⁴ pixels; half sums in float32; faster."""
    shape = sizes_of(x, len(ksizes))
    batch, *lengths, channels = shape
    axes = list(zip(shape, ksizes, strides, rates, strict=True))
    sweeps = [Sweep.of(*axis, padding) for axis in axes[1:-1]]

    def in_x(g: tf.Tensor) -> tf.Tensor:
        if all(s.stride == s.taps and s.rate == 1 for s in sweeps):
            return reshape(_lay_tiles(g, batch, sweeps, channels), shape)
        terms, sizes = widen(g), [batch, product(lengths), channels]
        if _is_faster_to_multiply(terms):
            sums = _add_by_product(terms, _origins(sweeps, outside=sizes[1]), *sizes)
        else:
            sums = add_along_axis(terms, _origins(sweeps, outside=-1), sizes, axis=1)
        return narrow(reshape(sums, shape), g.dtype)

    return in_x


@formula("ExtractVolumePatches", linear=FIRST, moves=FIRST)
def volume_patches(x: tf.Tensor, *, ksizes: list[int], strides: list[int], padding: str) -> Partial:
    """Right for unknown shapes and past 2²⁴ voxels; half sums in float32; faster."""
    padding = "CENTRED" if padding == "SAME" else padding
    return patches(x, ksizes=ksizes, strides=strides, rates=[1] * 5, padding=padding)


describe("DepthToSpace", "SpaceToDepth", linear=FIRST, selects=True, stacking=over_examples(0))


@stacks("SpaceToBatchND", "BatchToSpaceND", linear=FIRST, bounds=sums, moves=FIRST)
def blocks_as_batch(step: Step, x: Any, block: Any, margins: Any) -> tf.Tensor | None:
    """The rows become a last axis, which these ops leave alone."""
    if not vary_only([x, block, margins], [0]):
        return None
    return moved(step.run([moved(x.values, 0, -1), block, margins])[0], -1, 0)


def _lay_tiles(g: tf.Tensor, batch: Size, sweeps: list[Sweep], channels: Size) -> tf.Tensor:
    """Patches that lie edge to edge need no sum: only reordering, and trimming to the image."""
    covered = [s.patches * s.taps for s in sweeps]
    for axis, sweep in enumerate(sweeps[:-1]):
        later = sweeps[axis + 1 :]
        outer = product([batch, *covered[:axis], sweep.patches])
        run = product([*(s.taps for s in later), channels])
        g = swap_middle_axes(g, [outer, product([s.patches for s in later]), sweep.taps, run])
    g = reshape(g, [batch, *covered, channels])
    lengths = [s.length for s in sweeps]
    if are_known(lengths) and covered == lengths:
        return g
    missing = ([0, tf.maximum(n - c, 0)] for n, c in zip(lengths, covered, strict=True))
    g = tf.pad(g, [[0, 0], *missing, [0, 0]])
    return tf.slice(g, [0, *(s.margin for s in sweeps), 0], [batch, *lengths, channels])


def _origins(sweeps: list[Sweep], outside: Size) -> tf.Tensor:
    """The number of the pixel that each tap of each patch read, in the order of the output."""
    # NumPy does for known sizes in microseconds what takes a dozen eager ops. A graph would have
    # to store the result.
    xp = np if tf.executing_eagerly() else tf
    count_to = functools.partial(np.arange if xp is np else tf.range, dtype="int32")
    pixel, inside = 0, None
    for axis, s in enumerate(sweeps):
        position = count_to(s.patches)[:, None] * s.stride + count_to(s.taps) * s.rate - s.margin
        spread: list[Size] = [1] * (2 * len(sweeps))
        spread[axis], spread[len(sweeps) + axis] = s.patches, s.taps
        position = xp.reshape(position, spread)
        pixel = pixel * s.length + position
        within = xp.logical_and(position >= 0, position < s.length)
        inside = within if inside is None else xp.logical_and(inside, within)
    return tf.cast(xp.where(inside, pixel, outside), tf.int32)


def _is_faster_to_multiply(terms: tf.Tensor) -> bool:
    count = terms.shape.num_elements()
    return (
        (count is None or count >= _FEWEST_TERMS_TO_MULTIPLY)
        and terms.dtype.is_floating  # A complex product with 1 turns an infinity into NaN.
        and not is_compiling()
        and not tf.config.get_visible_devices("GPU")
    )


def _add_by_product(
    terms: tf.Tensor, origins: tf.Tensor, batch: Size, pixels: Size, channels: Size
) -> tf.Tensor:
    """Multiply by a sparse matrix of ones. Pixel number `pixels` collects the padding."""
    count = product(dimensions(origins))
    if are_known(batch, channels) and batch > 1 and channels < _FAST_WIDTHS[-1]:
        side_by_side = swap_middle_axes(terms, [1, batch, count, channels])
        sums = _add_by_product(side_by_side, origins, 1, pixels, batch * channels)
        return swap_middle_axes(sums, [1, pixels, batch, channels])
    fitting = (w for w in _FAST_WIDTHS if are_known(channels) and channels and channels % w == 0)
    width = next(fitting, None)
    width, parts = (channels, 1) if width is None else (width, channels // width)
    rows, columns = (pixels + 1) * parts, count * parts  # Of one image's block of the matrix.
    targets = tf.reshape(origins, [-1, 1]) * parts + tf.range(parts)
    block = tf.stack([tf.reshape(targets, [-1]), tf.range(columns)], axis=1)
    entries = block + tf.range(batch)[:, None, None] * tf.stack([rows, columns])
    sums = _ops.SparseTensorDenseMatMul(
        a_indices=reshape(entries, [batch * columns, 2]),
        a_values=tf.ones([batch * columns], terms.dtype),
        a_shape=tf.cast(tf.stack([batch * rows, batch * columns]), tf.int64),
        b=reshape(terms, [batch * columns, width]),
    )
    if not tf.executing_eagerly():  # pfor has no converter for this op.
        _internals.vectorize_as(sums, on_batches(sums.op))
    return tf.slice(
        reshape(sums, [batch, pixels + 1, channels]), [0] * 3, [batch, pixels, channels]
    )
