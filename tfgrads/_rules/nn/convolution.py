"""Convolutions whose backward kernels a CPU lacks, and those that stock has no rule for.

A convolution's gradients are convolutions again, in which stride and dilation trade places
(Dumoulin and Visin, 2016, section 4). The forward kernel takes both, and groups too.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import describe, mend_pfor, over_examples
from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.dimensions import Size, product, reshape, shaped_like, sizes_of
from tfgrads._core.tensors.placement import is_compiling, is_on_cpu
from tfgrads._rules.nn.convolution_rows import stacked_convolution, stacked_kernel_gradient
from tfgrads._rules.nn.window_wiring import convolved
from tfgrads._rules.nn.windows import at_least, framed, padding_before

_ops = tf.raw_ops


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The attributes of `Conv2D` and its backward kernels."""

    strides: Sequence[int]
    padding: str
    dilations: Sequence[int] = (1, 1, 1, 1)
    explicit_paddings: Sequence[int] = ()
    data_format: str = "NHWC"
    use_cudnn_on_gpu: bool = True

    def before(self, axis: int, size: Size, taps: Size) -> Size:
        """The padding ahead of an axis."""
        if self.padding == "EXPLICIT":
            return self.explicit_paddings[2 * axis]
        span = (taps - 1) * self.dilations[axis] + 1
        return padding_before(size, span, self.strides[axis], self.padding)


_IN_IMAGE: dict[str, Any] = {
    "factors": (1, 2),
    "mixes": True,
    "stacking": over_examples(2, sizes=0),
    "reads": convolved,
}


@formula("Conv2D", factors=(0, 1), mixes=True, stacking=stacked_convolution, reads=convolved)
def conv2d(
    x: tf.Tensor,
    w: tf.Tensor,
    *,
    strides: list[int],
    padding: str,
    dilations: list[int],
    explicit_paddings: list[int],
    data_format: str,
    use_cudnn_on_gpu: bool,
) -> Partials:
    """Works on a CPU when dilated or grouped."""
    how = Geometry(strides, padding, dilations, explicit_paddings, data_format, use_cudnn_on_gpu)
    return convolution_partials(x, w, how)


@formula("Conv2DBackpropInput", **_IN_IMAGE)
def conv2d_transpose(
    _: tf.Tensor,
    w: tf.Tensor,
    x: tf.Tensor,
    *,
    strides: list[int],
    padding: str,
    dilations: list[int],
    explicit_paddings: list[int],
    data_format: str,
    use_cudnn_on_gpu: bool,
) -> Partials:
    """Has Jacobians with explicit padding."""
    how = Geometry(strides, padding, dilations, explicit_paddings, data_format, use_cudnn_on_gpu)
    return (
        None,
        lambda g: convolution_partials(g, w, how)[1](x),
        lambda g: _ops.Conv2D(input=g, filter=w, **vars(how)),
    )


@formula("Conv", factors=(0, 1), mixes=True)
def conv(
    x: tf.Tensor,
    w: tf.Tensor,
    *,
    strides: list[int],
    padding: str,
    dilations: list[int],
    explicit_paddings: list[int],
    data_format: str,
    batch_dims: int,
) -> Partials:
    """Stock has no rule."""
    rank = len(strides)
    spatial, dilations = "DHW"[5 - rank :], dilations or [1] * rank
    layout = f"N{spatial}C" if data_format == "CHANNELS_LAST" else f"NC{spatial}"

    def one_batch_axis(t: tf.Tensor) -> tf.Tensor:
        sizes = sizes_of(t, batch_dims + rank - 1)
        return tf.reshape(t, [product(sizes[:batch_dims]), *sizes[batch_dims:]])

    flat, how = one_batch_axis(x), Geometry(strides, padding, dilations, explicit_paddings, layout)
    if rank == 4:
        in_x, in_w = convolution_partials(flat, w, how)
    else:
        same = {key: vars(how)[key] for key in ("strides", "padding", "dilations", "data_format")}
        in_x = lambda g: _ops.Conv3DBackpropInputV2(
            input_sizes=tf.shape(flat), filter=w, out_backprop=g, **same
        )
        in_w = lambda g: _ops.Conv3DBackpropFilterV2(
            input=flat, filter_sizes=tf.shape(w), out_backprop=g, **same
        )
    return (
        lambda g: tf.reshape(in_x(one_batch_axis(g)), tf.shape(x)),
        lambda g: in_w(one_batch_axis(g)),
    )


def convolution_partials(x: tf.Tensor, w: tf.Tensor, how: Geometry) -> tuple[Partial, Partial]:
    """The gradients of `Conv2D` in its input and in its filter."""
    if how.data_format != "NHWC" or is_compiling() or not is_on_cpu(x):
        return _by_backward_kernels(x, w, how)
    depths = [t.shape[axis] if t.shape.rank else None for t, axis in ((x, 3), (w, 2))]
    if max(how.dilations) > 1 or (None not in depths and depths[0] != depths[1]):
        return (lambda g: _in_input(x, w, g, how)), (lambda g: _in_filter(x, w, g, how))
    if None in depths:
        return _as_one_group(x, w, how)
    return _by_backward_kernels(x, w, how)


describe(
    "Conv3D",
    "DepthwiseConv2dNative",
    factors=(0, 1),
    mixes=True,
    stacking=stacked_convolution,
    reads=convolved,
)
describe("Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput", **_IN_IMAGE)
_IN_KERNEL = "Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter"
describe(*_IN_KERNEL, factors=(0, 2), mixes=True, stacking=stacked_kernel_gradient, reads=convolved)
mend_pfor("Conv2DBackpropFilter")  # Its converter hands the rows to the groups of a convolution.


def _by_backward_kernels(x: tf.Tensor, w: tf.Tensor, how: Geometry) -> tuple[Partial, Partial]:
    def in_x(g: tf.Tensor) -> tf.Tensor:
        return _ops.Conv2DBackpropInput(
            input_sizes=tf.shape(x, tf.int32), filter=w, out_backprop=g, **vars(how)
        )

    def in_w(g: tf.Tensor) -> tf.Tensor:
        padded, same = x, vars(how)
        if how.explicit_paddings and is_on_cpu(x):  # pfor drops this op's `explicit_paddings`.
            padded = tf.pad(x, np.reshape(how.explicit_paddings, [4, 2]))
            same = {**same, "padding": "VALID", "explicit_paddings": ()}
        return _ops.Conv2DBackpropFilter(
            input=padded, filter_sizes=tf.shape(w, tf.int32), out_backprop=g, **same
        )

    return in_x, in_w


def _as_one_group(x: tf.Tensor, w: tf.Tensor, how: Geometry) -> tuple[Partial, Partial]:
    """For channels that are unknown until run time. Groups make a block-diagonal filter."""
    channels, (rows, columns, depth, filters) = sizes_of(x, 4)[3], sizes_of(w, 4)
    groups = channels // depth
    owner = tf.range(filters) // at_least(filters // groups, 1)
    is_block = tf.equal(tf.range(groups)[:, None, None], owner)
    blocks = lambda t: tf.where(is_block, t, tf.zeros([], t.dtype))
    whole = tf.reshape(blocks(w[:, :, None]), [rows, columns, channels, filters])
    in_x, in_whole = _by_backward_kernels(x, whole, how)

    def in_w(g: tf.Tensor) -> tf.Tensor:
        by_group = tf.reshape(in_whole(g), [rows, columns, groups, depth, filters])
        return shaped_like(tf.reduce_sum(blocks(by_group), 2), w)

    return in_x, in_w


def _in_input(x: tf.Tensor, w: tf.Tensor, g: tf.Tensor, how: Geometry) -> tf.Tensor:
    """Convolve g, with zeros where the strides skipped, by each group's flipped transpose."""
    sizes, (*taps, depth, filters) = sizes_of(x, 4), sizes_of(w, 4)
    groups = sizes[3] // depth
    flipped = reshape(tf.reverse(w, [0, 1]), [*taps, depth, groups, filters // groups])
    flipped = reshape(tf.transpose(flipped, [0, 1, 4, 3, 2]), [*taps, filters // groups, sizes[3]])
    g, margins = _interleaved(g, how.strides), []
    for axis, count in zip((1, 2), taps, strict=True):
        reach = (count - 1) * how.dilations[axis]
        margins.append((reach - how.before(axis, sizes[axis], count), sizes[axis] + reach))
    dx = _ops.Conv2D(
        input=framed(g, margins),
        filter=flipped,
        strides=[1] * 4,
        padding="VALID",
        dilations=how.dilations,
    )
    return shaped_like(dx, x)


def _in_filter(x: tf.Tensor, w: tf.Tensor, g: tf.Tensor, how: Geometry) -> tf.Tensor:
    """Convolve x by g, with the examples as channels and a group's channels as examples."""
    x, g = _with_an_example(x), _with_an_example(g)
    sizes, (*taps, depth, _), counts = sizes_of(x, 4), sizes_of(w, 4), sizes_of(g, 4)
    margins = []
    for axis, count in zip((1, 2), taps, strict=True):
        length = (count - 1) * how.dilations[axis] + (counts[axis] - 1) * how.strides[axis] + 1
        margins.append((how.before(axis, sizes[axis], count), length))
    batch, groups, lengths = sizes[0], sizes[3] // depth, [length for _, length in margins]
    by_group = reshape(framed(x, margins), [batch, *lengths, groups, depth])
    dw = _ops.Conv2D(
        input=reshape(tf.transpose(by_group, [4, 1, 2, 3, 0]), [depth, *lengths, groups * batch]),
        filter=tf.transpose(g, [1, 2, 0, 3]),
        strides=how.dilations,
        padding="VALID",
        dilations=how.strides,
    )
    return shaped_like(tf.transpose(dw, [1, 2, 0, 3]), w)


def _with_an_example(x: tf.Tensor) -> tf.Tensor:
    """One example of zeros for a batch of none, since the kernel takes no filter of depth 0."""
    if x.shape.rank and x.shape[0]:
        return x
    return tf.pad(x, [[0, at_least(1 - sizes_of(x, 4)[0], 0)], [0, 0], [0, 0], [0, 0]])


def _interleaved(g: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    """Each pixel of g followed by zeros, up to the next stride."""
    if max(strides) == 1:
        return g
    (batch, rows, columns, channels), (_, down, across, _) = sizes_of(g, 4), strides
    cells = reshape(g, [batch * rows, 1, columns, channels])
    cells = tf.pad(cells, [[0, 0], [0, down - 1], [0, 0], [0, (across - 1) * channels]])
    return reshape(cells, [batch, rows * down, columns * across, channels])
