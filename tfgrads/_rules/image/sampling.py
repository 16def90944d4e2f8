"""What the image rules share. Each op samples pixels: it is linear in the image."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.primitives.linear import Map
from tfgrads._core.rules.absorbing import times_mask
from tfgrads._core.tensors.dimensions import Dimensions, Size, are_known, dimensions, sizes_of
from tfgrads._core.tensors.sparse import densify


class Taps(NamedTuple):
    """Along one axis, output i is Σₖ weights[i, k] · input[sources[i, k]]."""

    sources: tf.Tensor
    weights: tf.Tensor | None = None  # Without them, output i is input[sources[i]].


def sizes(images: tf.Tensor) -> list[Size]:
    """Batch, height, width and channels."""
    return sizes_of(images, 4)


def extent(images: tf.Tensor) -> Dimensions:
    """Height and width: two integers, or one tensor that a rule can be handed whole."""
    pair = sizes(images)[1:3]
    return pair if are_known(pair) else tf.stack(pair)


def as_float(size: Size) -> tf.Tensor:
    return tf.cast(size, tf.float32)


def spread_taps(g: tf.Tensor, rows: Taps, columns: Taps, height: Size, width: Size) -> tf.Tensor:
    """The adjoint of sampling rows and columns by their taps."""

    def along_first(g: tf.Tensor, taps: Taps, size: Size) -> tf.Tensor:
        if taps.weights is not None:
            g = times_mask(taps.weights[:, :, None, None, None], g[:, None])
        return tf.math.unsorted_segment_sum(g, taps.sources, size)

    g = along_first(tf.transpose(g, [1, 0, 2, 3]), rows, height)
    g = along_first(tf.transpose(g, [2, 1, 0, 3]), columns, width)
    return tf.transpose(g, [1, 2, 0, 3])


def spread_pixels(g: tf.Tensor, pixels: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
    """Add each vector of channels in g to the pixel with that number. Number −1 is nowhere."""
    batch, height, width, _ = sizes(images)
    sums = tf.math.unsorted_segment_sum(g, pixels, batch * height * width)
    return tf.reshape(sums, [batch, height, width, dimensions(g)[-1]])


def sampling_pair(
    apply: Map, adjoint: Map, by_geometry: Callable[..., Sequence[Any]]
) -> tuple[Map, Map]:
    """`linear_pair` for settings, all of them tensors, that have gradients too.

    `by_geometry(image, g, *settings)` gives the gradients of ⟨g, apply(image, *settings)⟩ in them.
    It may open no tape, because none records while forward mode transposes a pullback.
    """

    def sampling(x: tf.Tensor, *settings: tf.Tensor, is_adjoint: bool = False) -> tf.Tensor:
        may_move = not tf.executing_eagerly() or _internals.possible_gradient_order(settings) > 0

        def pullback(known: Tensors, upstream: Tensors) -> list[Any]:
            (x, *settings), g = known, densify(upstream[0])
            pair = (g, x) if is_adjoint else (x, g)
            geometry = by_geometry(*pair, *settings) if may_move else [None] * len(settings)
            return [sampling(g, *settings, is_adjoint=not is_adjoint), *geometry]

        compute = adjoint if is_adjoint else apply
        return attach(lambda *inputs: [compute(*inputs)], [x, *settings], pullback)[0]

    return sampling, functools.partial(sampling, is_adjoint=True)
