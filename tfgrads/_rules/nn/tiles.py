"""Max pooling's gradient for windows that tile the input, with no index per element.

Tensors here are channels-last, and `axes` are the pooled ones between the batch and the channels.
"""

import itertools
import math

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.dimensions import are_known, reshape, sizes_of
from tfgrads._core.tensors.selection import filled_like
from tfgrads._core.tensors.xla import is_compiling
from tfgrads._rules.nn.windows import Axis, expected_count, framed

_ops = tf.raw_ops

# Each element of a window takes a few ops, which must be worth this many elements of the input.
_ELEMENTS_PER_TAP = 16_384
_MOST_TAPS, _FEWEST_CHANNELS = 32, 8
_WORDS = {8: tf.int64, 4: tf.int32, 2: tf.int16, 1: tf.int8}


def are_faster(x: tf.Tensor, widths: list[int], strides: list[int]) -> bool:
    """Whether `spread` applies to this pool, and beats a CPU's kernel."""
    taps = math.prod(widths)
    if widths != strides or widths[0] * widths[-1] > 1 or not 1 < taps <= _MOST_TAPS:
        return False
    if is_compiling():
        return True
    is_large = expected_count(x.shape) >= _ELEMENTS_PER_TAP * taps
    return is_large and (len(widths) == 5 or not _kernel_is_faster(x))


def _kernel_is_faster(images: tf.Tensor) -> bool:
    """Eager ops cannot work in place, and oneDNN's forward kernel keeps where each maximum was."""
    channels = images.shape[-1] if images.shape.rank else None
    return tf.executing_eagerly() or _internals.uses_onednn() or (channels or 0) < _FEWEST_CHANNELS


def spread(x: tf.Tensor, y: tf.Tensor, g: tf.Tensor, axes: list[Axis]) -> tf.Tensor:
    """g at the first maximum of each tile of x, whose maxima are y, and 0 elsewhere."""
    batch, *_, channels = sizes_of(x, len(axes) + 2)
    lengths = [axis.count * axis.width for axis in axes]
    whole = framed(x, [(a.before, n) for a, n in zip(axes, lengths, strict=True)], x.dtype.min)
    tiled = [size for axis in axes for size in (axis.count, axis.width)]
    tiled = [batch * tiled[0], *tiled[1:], channels]
    per_tile = [1 if i % 2 else size for i, size in enumerate(tiled)]
    tiles, g = reshape(whole, tiled), reshape(g, per_tile)
    widths = [axis.width for axis in axes]
    # Kernels broadcast over at most five axes, and slowly over a short last one. XLA may round x
    # differently where it computes y.
    if len(axes) == 2 and are_known(channels) and channels >= 4 and not is_compiling():
        first = _first_hits(_ops.GreaterEqual(x=tiles, y=reshape(y, per_tile)), widths, channels)
        dx = _ops.MulNoNan(x=g, y=_ops.Cast(x=first, DstT=g.dtype))
    else:
        dx = _by_running_maximum(tiles, g, widths)
    return framed(reshape(dx, [batch, *lengths, channels]), [(-a.before, a.size) for a in axes])


def _first_hits(hits: tf.Tensor, widths: list[int], channels: int) -> tf.Tensor:
    """1 at each tile's first hit, or at its start if it has none. Flags go up to 8 to a word."""
    size, shape = math.gcd(channels, 8), sizes_of(hits, 5)
    flags = reshape(_ops.Cast(x=hits, DstT=tf.int8), [*shape[:4], channels // size, size])
    words = tf.bitcast(flags, _WORDS[size]) if size > 1 else reshape(flags, shape)
    seen = list(itertools.accumulate(_taps(words, widths), tf.bitwise.bitwise_or))
    later = [_ops.Sub(x=now, y=before) for before, now in itertools.pairwise(seen)]
    every_flag = tf.constant(int.from_bytes(b"\1" * size, "big"), words.dtype)
    first = _joined([_ops.Sub(x=every_flag, y=_ops.Sub(x=seen[-1], y=seen[0])), *later], widths)
    return reshape(tf.bitcast(first, tf.int8), shape)


def _by_running_maximum(tiles: tf.Tensor, g: tf.Tensor, widths: list[int]) -> tf.Tensor:
    """The last element that exceeds all before it takes g."""
    (best, *others), records = _taps(tiles, widths), []
    for tap in others:
        records.append(_ops.Less(x=best, y=tap))
        best = _ops.Select(condition=records[-1], x=tap, y=best)
    zeros, shares = filled_like(g, 0), []
    for is_record in reversed(records):
        shares.append(_ops.Select(condition=is_record, x=g, y=zeros))
        g = _ops.Select(condition=is_record, x=zeros, y=g)
    return _joined([g, *reversed(shares)], widths)


def _taps(tiles: tf.Tensor, widths: list[int]) -> list[tf.Tensor]:
    """For each place in a tile, in row-major order, what every tile holds there."""
    extent = np.array([-1, 1] * len(widths) + [-1], np.int32)  # Lists are slow eagerly.
    starts = ([k for i in place for k in (0, i)] + [0] for place in np.ndindex(*widths))
    return [
        _ops.Slice(input=tiles, begin=np.array(start, np.int32), size=extent) for start in starts
    ]


def _joined(taps: list[tf.Tensor], widths: list[int]) -> tf.Tensor:
    """The inverse of `_taps`."""
    for axis, width in reversed([pair for pair in enumerate(widths) if pair[1] > 1]):
        taps = [
            _ops.ConcatV2(values=taps[i : i + width], axis=2 * axis + 1)
            for i in range(0, len(taps), width)
        ]
    return taps[0]
