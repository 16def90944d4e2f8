"""Fused batch normalization (Ioffe and Szegedy, 2015).

y = scale (x − mean) / √(variance + ε) + offset.
The outputs after the two statistics are the kernels' own scratch space, which differs by device.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import Labelled, Site, Wiring, by_labels
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import attribute, is_wanted, rule
from tfgrads._core.rules.restated import pull_back
from tfgrads._core.tensors.dimensions import sizes_of
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import densify


class _Channels:
    """Moving between a batch and vectors over its channels, in one data format."""

    def __init__(self, op: tf.Operation) -> None:
        self.layout = attribute(op, "data_format")
        self.axes = [axis for axis, name in enumerate(self.layout) if name != "C"]

    def spread(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, [-1 if name == "C" else 1 for name in self.layout])

    def mean(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(x, self.axes, keepdims=True)


def _within_channels(site: Site) -> Wiring:
    """Without training, it is elementwise."""
    channel = site.step.channel_axis % len(site.shape_of(0))

    def labelled(x: np.ndarray, side: str) -> Labelled:
        name = lambda i: (side, i) if i != channel and site.step.attributes["is_training"] else i
        return Labelled(x, [channel] if x.ndim == 1 else list(map(name, range(x.ndim))))

    return by_labels(labelled(site.results, "result"), labelled(site.sources, "source"))


@rule(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    mixes=True,
    costly=True,
    reads=_within_channels,
)
def batch_norm(op: tf.Operation, g: tf.Tensor, *upstream: Any) -> list[tf.Tensor | None]:
    """Differentiates the statistics too, both those that it takes and those that it returns."""
    statistics = [None if _internals.is_unused(u) else densify(u) for u in upstream[:2]]
    return (_training if attribute(op, "is_training") else _inference)(op, densify(g), *statistics)


@rule(
    "FusedBatchNormGrad",
    "FusedBatchNormGradV2",
    "FusedBatchNormGradV3",
    mixes=True,
    costly=True,
    reads=_within_channels,
)
def batch_norm_backward(op: tf.Operation, *upstream: Any) -> list[tf.Tensor | None]:
    """Right at third order, where stock holds the mean fixed, and in the given statistics."""
    channels, epsilon = _Channels(op), attribute(op, "epsilon")

    def backward(
        g: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, *given: tf.Tensor
    ) -> list[tf.Tensor]:
        dtype, g, x = x.dtype, widen(g), widen(x)
        centred = x - (channels.spread(given[0]) if given else channels.mean(x))
        variance = channels.spread(given[1]) if given else channels.mean(tf.square(centred))
        steepness = tf.math.rsqrt(variance + epsilon)
        normal = centred * steepness
        free = g if given else g - channels.mean(g) - normal * channels.mean(g * normal)
        dx = narrow(free * (channels.spread(scale) * steepness), dtype)
        return [dx, tf.reduce_sum(g * normal, channels.axes), tf.reduce_sum(g, channels.axes)]

    inputs = op.inputs[: 3 if attribute(op, "is_training") else 5]
    gradients = pull_back(backward, inputs, list(map(densify, upstream[:3])))
    return [*gradients, *[None] * (len(op.inputs) - len(inputs))]


def _training(op: tf.Operation, g: tf.Tensor, g_mean: Any, g_variance: Any) -> list[Any]:
    """The statistics returned are a share of the batch's, and the rest those that were given."""
    x, channels, share = op.inputs[0], _Channels(op), attribute(op, "exponential_avg_factor")
    dx, dscale, doffset = _by_kernel(op, g, x, op.outputs[3:], channels.layout)
    if g_mean is not None or g_variance is not None:
        wide, dx = widen(x), widen(dx)
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(x), channels.axes)), wide.dtype)
        if g_mean is not None:
            dx += channels.spread(g_mean * share / tf.maximum(count, 1))
        if g_variance is not None:  # It is the unbiased estimate.
            slope = channels.spread(g_variance * (2 * share) / tf.maximum(count - 1, 1))
            dx += times(wide - channels.mean(wide), slope)
    kept = [None if u is None or share == 1 else u * (1 - share) for u in (g_mean, g_variance)]
    return [narrow(dx, x.dtype), dscale, doffset, *kept]


def _inference(op: tf.Operation, g: tf.Tensor, g_mean: Any, g_variance: Any) -> list[Any]:
    """The statistics returned are those that were given."""
    x, scale, _, mean, variance = op.inputs
    layout, scratch = _Channels(op).layout, [mean, variance, *op.outputs[5:]]
    last = layout.replace("C", "") + "C"  # The only layout that the kernel takes here.

    def moved(t: tf.Tensor, source: str, target: str) -> tf.Tensor:
        return t if source == target else tf.transpose(t, list(map(source.index, target)))

    g, x = moved(g, layout, last), moved(x, layout, last)
    dx, dscale, doffset = _by_kernel(op, g, x, scratch, last)
    gradients = [moved(dx, last, layout), dscale, doffset, None, None]
    if is_wanted(op, 3) or is_wanted(op, 4):
        steepness = tf.math.rsqrt(variance + attribute(op, "epsilon"))
        dmean = times(-scale * steepness, doffset)
        dvariance = times(-0.5 * scale * tf.square(steepness), dscale)
        pairs = (dmean, g_mean), (dvariance, g_variance)
        gradients[3:] = [d if direct is None else d + direct for d, direct in pairs]
    return gradients


def _by_kernel(
    op: tf.Operation, g: tf.Tensor, x: tf.Tensor, scratch: list[tf.Tensor], layout: str
) -> list[tf.Tensor]:
    if "D" in layout:  # `tape.jacobian` takes this kernel for images only.
        sizes, depth = sizes_of(x, 5), layout.index("D")
        merged = [*sizes[:depth], sizes[depth] * sizes[depth + 1], *sizes[depth + 2 :]]
        g, x = (tf.reshape(t, merged) for t in (g, x))
        dx, *others = _by_kernel(op, g, x, scratch, layout.replace("D", ""))
        return [tf.reshape(dx, sizes), *others]
    kernel = getattr(tf.raw_ops, op.type.replace("Norm", "NormGrad"))
    return kernel(
        y_backprop=g,
        x=x,
        scale=op.inputs[1],
        **{f"reserve_space_{i}": space for i, space in enumerate(scratch, 1)},
        epsilon=attribute(op, "epsilon"),
        data_format=layout,
        is_training=attribute(op, "is_training"),
    )[:3]
