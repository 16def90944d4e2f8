"""Convolutions that mirror, and perhaps first resize, their input."""

import warnings

import tensorflow as tf

from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.dimensions import Size, are_known, sizes_of
from tfgrads._rules.nn.convolution import Geometry, convolution_partials
from tfgrads._rules.nn.windows import at_least, framed

_ops = tf.raw_ops

_FIRST_IMAGE_ONLY = (
    "TensorFlow's fused pad and resize convolutions compute later images of a batch from the "
    "first, so their value is wrong. The gradient is that of convolving each image. "
    "Use tf.pad and tf.nn.conv2d, or a batch of one."
)


@formula("FusedPadConv2D", widened=True)
def pad_and_convolve(
    x: tf.Tensor, paddings: tf.Tensor, w: tf.Tensor, *, mode: str, strides: list[int], padding: str
) -> tuple[Partial, None, Partial]:
    """Stock has no rule."""
    padded = _ops.MirrorPad(input=x, paddings=paddings, mode=mode)
    (batch, *sizes, _), taps = sizes_of(padded, 4), sizes_of(w, 4)
    if are_known(batch) and batch > 1:
        warnings.warn(_FIRST_IMAGE_ONLY, stacklevel=2)
    windows = [_span(sizes[i], taps[i], strides[i + 1], padding) for i in (0, 1)]
    in_read, in_w = convolution_partials(framed(padded, windows), w, Geometry(strides, "VALID"))

    def in_x(g: tf.Tensor) -> tf.Tensor:
        undone = [(-offset, size) for (offset, _), size in zip(windows, sizes, strict=True)]
        return _ops.MirrorPadGrad(input=framed(in_read(g), undone), paddings=paddings, mode=mode)

    return in_x, None, in_w


@formula("FusedResizeAndPadConv2D", widened=True)
def resize_pad_and_convolve(
    x: tf.Tensor,
    size: tf.Tensor,
    paddings: tf.Tensor,
    w: tf.Tensor,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: list[int],
    padding: str,
) -> Partials:
    """Stock has no rule."""

    def interpolation(axis: int) -> tf.Tensor:
        """The resize along one axis as a matrix, since its own kernels round to float32."""
        basis = tf.eye(sizes_of(x, 4)[axis])[None, :, None]
        resized = _ops.ResizeBilinear(
            images=basis, size=[size[axis - 1], 1], align_corners=resize_align_corners
        )
        return tf.cast(resized[0, :, 0], x.dtype)

    rows, columns = interpolation(1), interpolation(2)
    resized = tf.einsum("jw,niwc->nijc", columns, tf.einsum("ih,nhwc->niwc", rows, x))
    in_resized, _, in_w = pad_and_convolve(
        resized, paddings, w, mode=mode, strides=strides, padding=padding
    )

    def in_x(g: tf.Tensor) -> tf.Tensor:
        return tf.einsum("ih,niwc->nhwc", rows, tf.einsum("jw,nijc->niwc", columns, in_resized(g)))

    return in_x, None, None, in_w


def _span(size: Size, taps: Size, stride: int, padding: str) -> tuple[Size, Size]:
    """Where an axis lies among what its windows read, and how much they read.

    Unlike `Conv2D`, these kernels centre windows that leave part of the axis over.
    """
    is_valid = padding == "VALID"
    length = (size - (taps if is_valid else 1)) // stride * stride + taps
    excess = length - size + is_valid
    return at_least(excess, 0) // 2 - at_least(-excess, 0) // 2, length
