"""The windows of pools and convolutions, and where in them the maxima lie."""

import dataclasses
import math
from collections.abc import Mapping

import tensorflow as tf

from tfgrads._core.tensors.dimensions import Size, are_known, product, reshape, sizes_of
from tfgrads._rules.array.indexing import take


@dataclasses.dataclass(frozen=True)
class Axis:
    """`count` windows of `width` elements, the first of which starts in the padding `before`."""

    size: Size
    count: Size
    width: Size
    stride: Size
    before: Size = 0

    def coordinates(self, dilation: int = 1) -> tf.Tensor:
        """A row for each window. Those in the padding are out of range."""
        starts = tf.range(self.count) * self.stride - self.before
        return starts[:, None] + tf.range(self.width) * dilation


def at_least(size: Size, floor: int) -> Size:
    return max(size, floor) if are_known(size) else tf.maximum(size, floor)


def padding_before(size: Size, span: Size, stride: Size, padding: str) -> Size:
    """TensorFlow's "SAME" pads just enough for ⌈size / stride⌉ windows, the odd element last."""
    if padding == "VALID":
        return 0
    return at_least((size - 1) // stride * stride + span - size, 0) // 2


def framed(x: tf.Tensor, margins: list[tuple[Size, Size]], fill: float = 0) -> tf.Tensor:
    """Shift each axis between x's first and last by an offset, and pad or crop it to a length."""
    sizes = sizes_of(x, len(margins) + 2)[1:-1]
    paddings = [
        [at_least(offset, 0), at_least(length - offset - size, 0)]
        for (offset, length), size in zip(margins, sizes, strict=True)
    ]
    if not are_known(paddings) or any(map(any, paddings)):
        x = tf.pad(x, [[0, 0], *paddings, [0, 0]], constant_values=fill)
    starts, lengths = [at_least(-offset, 0) for offset, _ in margins], [n for _, n in margins]
    if are_known(lengths) and x.shape[1:-1] == lengths:
        return x
    return tf.slice(x, [0, *starts, 0], [-1, *lengths, -1])


def first_maxima(x: tf.Tensor, sizes: list[Size], windows: Mapping[int, tf.Tensor]) -> tf.Tensor:
    """For each window, the position in the flattened x of its first maximum in row-major order.

    `windows` gives each pooled axis's coordinates, a row per window. A maximum over a box is one
    over each axis in turn, so the work grows with the sum of the widths, not their product.
    """
    values, sizes = tf.stop_gradient(x), list(sizes)
    positions = None
    for axis in sorted(windows, reverse=True):
        size, outer, inner = sizes[axis], product(sizes[:axis]), product(sizes[axis + 1 :])
        # Padding repeats the window's nearest element, which changes no maximum.
        rows = tf.cast(tf.clip_by_value(windows[axis], 0, size - 1), tf.int64)
        sizes[axis], width = sizes_of(rows, 2)
        candidates = tf.gather(reshape(values, [outer, size, inner]), rows, axis=1)
        taps = _range(sizes[axis], width)[:, None] + tf.argmax(candidates, 2)
        coordinates = tf.gather(tf.reshape(rows, [-1]), taps)
        chosen = _range(outer, size * inner)[:, None, None] + coordinates * _long(inner)
        chosen += _range(inner, 1)
        values = take(values, chosen)
        positions = chosen if positions is None else take(positions, chosen)
    return reshape(_range(product(sizes), 1) if positions is None else positions, sizes)


def expected_count(sizes: tf.TensorShape) -> float:
    """A guess at the number of elements, for choosing between two forms by their speed."""
    return math.prod(32 if size is None else size for size in sizes) if sizes.rank else math.inf


def _range(count: Size, step: Size) -> tf.Tensor:
    return tf.range(_long(count)) * _long(step)


def _long(size: Size) -> tf.Tensor:
    return tf.constant(size, tf.int64) if are_known(size) else tf.cast(size, tf.int64)
