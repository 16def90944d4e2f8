"""Running a convolution, or its gradient in the kernel, for many rows at once."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import Stack, Step, constant, moved, over_examples, repeated
from tfgrads._core.tensors.dimensions import Size, dimensions, folded, product, reshape


def stacked_convolution(step: Step, images: Any, kernel: Any) -> Any:
    if not isinstance(kernel, Stack):
        return over_examples(0)(step, images, kernel)
    if isinstance(images, Stack):
        return None
    [y] = step.run([images, _in_channels(kernel, -1)])
    return _out_of_channels(y, step.channel_axis, kernel.count)


def stacked_kernel_gradient(step: Step, images: Any, sizes: Any, g: Any) -> tf.Tensor | None:
    if isinstance(sizes, Stack):
        return None
    *window, channels = constant(sizes) or tf.unstack(sizes, images.shape.rank)
    if not isinstance(images, Stack):
        wider = tf.stack([*window, channels * g.count])
        [kernels] = step.run([images, wider, _in_channels(g, step.channel_axis)])
        return _out_of_channels(kernels, -1, g.count)
    padding = step.attributes["padding"].decode()
    is_plain = step.type == "Conv2DBackpropFilter" and step.channel_axis == -1
    is_grouped = not constant(sizes) or images.shape[-1] != window[2]
    if images.suits_a_kernel_each or not is_plain or is_grouped or padding == "EXPLICIT":
        return None
    # Each row's patches times its gradient.
    strides, rates = step.attributes["strides"], step.attributes["dilations"]
    patches = tf.image.extract_patches(
        folded(images.values), [1, *window[:2], 1], strides, rates, padding
    )
    g = repeated(g, images.count)
    count, *places, _ = dimensions(g)
    patches = reshape(patches, [count, product(places), product(window)])
    flat = reshape(g, [count, product(places), channels])
    return reshape(tf.matmul(patches, flat, transpose_a=True), [count, *window, channels])


def _in_channels(x: Stack, axis: int) -> tf.Tensor:
    """Each channel becomes one for each row. They stay together, and so in the same group."""
    axis %= x.shape.rank
    count, *sizes = dimensions(x.values)
    sizes[axis] = sizes[axis] * count
    return reshape(moved(x.values, 0, axis + 1), sizes)


def _out_of_channels(x: tf.Tensor, axis: int, count: Size) -> tf.Tensor:
    axis %= x.shape.rank
    sizes = dimensions(x)
    split = [*sizes[:axis], sizes[axis] // count, count, *sizes[axis + 1 :]]
    return moved(reshape(x, split), axis + 1, 0)
