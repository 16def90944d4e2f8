"""Max pooling's gradient for windows that tile the input, with no index per element.

Tensors here are channels-last, and `axes` are the pooled ones between the batch and the channels.
"""

import math

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.dimensions import reshape, sizes_of
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.selection import filled_like
from tfgrads._rules.nn.windows import Axis, expected_count, framed

_ops = tf.raw_ops

# A tap is one place in the window. Each takes a few ops, which only a large input repays.
_MOST_TAPS, _ELEMENTS_PER_TAP = 32, 16_384
_FEWEST_CHANNELS = 8


def are_faster(x: tf.Tensor, widths: list[int], strides: list[int]) -> bool:
    """Whether `spread` applies to this pool, and beats a CPU's backward kernel."""
    taps = math.prod(widths)
    if widths != strides or widths[0] * widths[-1] > 1 or not 1 < taps <= _MOST_TAPS:
        return False
    if is_compiling():
        return True
    # Eager ops cannot work in place, and oneDNN's forward kernel keeps where each maximum was.
    if tf.executing_eagerly() or _internals.uses_onednn() or not x.shape.rank:
        return False
    is_large = expected_count(x.shape) >= _ELEMENTS_PER_TAP * taps
    return is_large and (x.shape[-1] or 0) >= _FEWEST_CHANNELS


def spread(x: tf.Tensor, g: tf.Tensor, axes: list[Axis]) -> tf.Tensor:
    """g at the first maximum of each tile of x, and 0 elsewhere."""
    batch, *_, channels = sizes_of(x, len(axes) + 2)
    lengths = [axis.count * axis.width for axis in axes]
    whole = framed(x, [(a.before, n) for a, n in zip(axes, lengths, strict=True)], x.dtype.min)
    tiled = [size for axis in axes for size in (axis.count, axis.width)]
    tiled = [batch * tiled[0], *tiled[1:], channels]
    per_tile = [1 if i % 2 else size for i, size in enumerate(tiled)]
    dx = _by_running_maximum(reshape(whole, tiled), reshape(g, per_tile), [a.width for a in axes])
    return framed(reshape(dx, [batch, *lengths, channels]), [(-a.before, a.size) for a in axes])


def _by_running_maximum(tiles: tf.Tensor, g: tf.Tensor, widths: list[int]) -> tf.Tensor:
    """The last tap that exceeds all before it takes g. The odd axes of `tiles` run over a tile."""
    starts = ([k for i in place for k in (0, i)] + [0] for place in np.ndindex(*widths))
    best, *others = (tf.slice(tiles, start, [-1, 1] * len(widths) + [-1]) for start in starts)
    records = []
    for tap in others:
        records.append(best < tap)
        best = _ops.Select(condition=records[-1], x=tap, y=best)
    zeros, shares = filled_like(g, 0), []
    for is_record in reversed(records):
        shares.append(_ops.Select(condition=is_record, x=g, y=zeros))
        g = _ops.Select(condition=is_record, x=zeros, y=g)
    shares = [g, *reversed(shares)]
    for axis, width in reversed([pair for pair in enumerate(widths) if pair[1] > 1]):
        groups = (shares[i : i + width] for i in range(0, len(shares), width))
        shares = [tf.concat(group, 2 * axis + 1) for group in groups]
    return shares[0]
