"""Extracting patches. The gradient adds each patch back where it came from."""

import dataclasses

import numpy as np
import tensorflow as tf

from tfgrads._core.absorbing import keep_where
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import rule
from tfgrads._core.dimensions import Size, are_known, dimensions, is_one, product, reshape
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._rules.array.gather import add_along_axis

# Folding by axes takes more ops, which pays only for large images and moderate overlaps.
_FEWEST_PIXELS_TO_FOLD = 256
_DEEPEST_OVERLAP_TO_FOLD = 16


@dataclasses.dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis: tap t of patch p reads p·stride + t·rate − margin."""

    length: Size
    patches: Size
    taps: int
    stride: int
    rate: int
    margin: Size

    def folds_well(self) -> bool:
        """Whether all positions but those near the ends are read by the same few patches."""
        overlap, remainder = divmod(self.taps, self.stride)
        return (
            are_known(self.length)
            and remainder == 0
            and 1 in (self.stride, self.rate)
            and overlap <= _DEEPEST_OVERLAP_TO_FOLD
            and self.length <= 2 * self.patches * self.stride
        )

    def readers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each position, a column of the patches and taps that read it, and which exist."""
        offset = np.arange(self.length) + self.margin
        tap = offset % self.stride + np.arange(0, self.taps, self.stride)[:, None]
        patch = (offset - tap * self.rate) // self.stride
        exists = (patch >= 0) & (patch < self.patches)
        return patch * exists, tap, exists


@rule("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Right for unknown shapes and past 2²⁴ pixels; half sums in float32; faster."""
    shape = dimensions(op.inputs[0])
    if not isinstance(shape, list):
        shape = tf.unstack(shape, len(op.get_attr("ksizes")))
    batch, *lengths, channels = shape
    sweeps = [_sweep(op, axis, length) for axis, length in enumerate(lengths, start=1)]
    add_back = _fold if _is_worth_folding(batch, sweeps, channels) else _scatter
    return [narrow(reshape(add_back(widen(densify(g)), batch, sweeps, channels), shape), g.dtype)]


def _sweep(op: tf.Operation, axis: int, length: Size) -> Sweep:
    is_image = op.type == "ExtractImagePatches"
    taps, stride = op.get_attr("ksizes")[axis], op.get_attr("strides")[axis]
    rate = op.get_attr("rates")[axis] if is_image else 1
    span = (taps - 1) * rate + 1
    larger = max if are_known(length) else tf.maximum
    if tf.compat.as_str(op.get_attr("padding")) == "VALID":
        return Sweep(length, larger((length - span + stride) // stride, 0), taps, stride, rate, 0)
    patches = (length + stride - 1) // stride
    excess = (patches - 1) * stride + span - length
    margin = larger(excess, 0) // 2
    if not is_image:  # The volume kernel also centres windows that fall short of the axis.
        margin -= larger(-excess, 0) // 2
    return Sweep(length, patches, taps, stride, rate, margin)


def _scatter(g: tf.Tensor, batch: Size, sweeps: list[Sweep], channels: Size) -> tf.Tensor:
    """Add every tap of every patch to its pixel, in one segment sum."""
    pixel, inside = 0, True
    for axis, s in enumerate(sweeps):
        position = tf.range(s.patches)[:, None] * s.stride + tf.range(s.taps) * s.rate - s.margin
        spread: list[Size] = [1] * (2 * len(sweeps))
        spread[axis], spread[len(sweeps) + axis] = s.patches, s.taps
        position = reshape(position, spread)
        pixel = pixel * s.length + position
        inside &= (position >= 0) & (position < s.length)
    pixels = product([s.length for s in sweeps])
    return add_along_axis(g, tf.where(inside, pixel, -1), [batch, pixels, channels], axis=1)


def _is_worth_folding(batch: Size, sweeps: list[Sweep], channels: Size) -> bool:
    if not all(s.folds_well() for s in sweeps):
        return False
    # A segment sum moves a whole batch at a time, where overlapping folds move single numbers.
    if is_one(channels) and not is_one(batch) and sweeps[-1].taps > sweeps[-1].stride:
        return False
    return product([s.length for s in sweeps]) >= _FEWEST_PIXELS_TO_FOLD


def _fold(g: tf.Tensor, outer: Size, sweeps: list[Sweep], channels: Size) -> tf.Tensor:
    """Undo the sweeps one at a time, so that the largest one moves long runs of memory."""
    if not sweeps:
        return g
    sweep, *later = sweeps
    columns = product([s.patches for s in later])
    run = product([s.taps for s in later]) * channels
    g = reshape(g, [outer, sweep.patches * columns * sweep.taps, run])
    patch, tap, exists = sweep.readers()
    sources = (patch[..., None] * columns + np.arange(columns)) * sweep.taps + tap[..., None]

    def folded(part: slice) -> tf.Tensor:
        layers = zip(sources[:, part], exists[:, part], strict=True)
        terms, count = [_take(g, rows, keep) for rows, keep in layers], part.stop - part.start
        rest = _fold(tf.raw_ops.AddN(inputs=terms), outer * count, later, channels)
        return reshape(rest, [outer, count * product([s.length for s in later]), channels])

    return tf.concat([folded(part) for part in _edges_and_middle(exists.all(axis=0))], axis=1)


def _edges_and_middle(complete: np.ndarray) -> list[slice]:
    """Only the edges, where some patches are missing, need a mask."""
    start, stop = int(np.argmax(complete)), len(complete) - int(np.argmax(complete[::-1]))
    bounds = [(0, start), (start, stop), (stop, len(complete))]
    return [slice(a, b) for a, b in bounds if a < b]


def _take(g: tf.Tensor, rows: np.ndarray, keep: np.ndarray) -> tf.Tensor:
    taken = g
    if not np.array_equal(rows.ravel(), np.arange(g.shape[1])):
        taken = tf.raw_ops.GatherV2(params=g, indices=rows.ravel(), axis=1)
    return taken if keep.all() else keep_where(np.repeat(keep, rows.shape[1])[:, None], taken)
