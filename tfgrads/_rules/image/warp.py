"""The projective warp.

With a transform t, output pixel (X, Y) reads the image at x = (t₀X + t₁Y + t₂) / p and
y = (t₃X + t₄Y + t₅) / p, where p = t₆X + t₇Y + 1. The adjoint adds the gradient to those places.
"""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, shared
from tfgrads._core.rules.withheld import warn_withheld, withheld_formula
from tfgrads._core.tensors.dimensions import Size
from tfgrads._core.tensors.precision import cast
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._rules.image.sampling import as_float, sizes, spread_pixels

_ops = tf.raw_ops


@withheld_formula(
    "ImageProjectiveTransformV2",
    "ImageProjectiveTransformV3",
    core_ranks=[None, 1, None, None],
    widened=True,
)
def warp(
    images: tf.Tensor,
    transforms: tf.Tensor,
    *rest: tf.Tensor | None,
    op_type: str,
    interpolation: str,
    fill_mode: str,
) -> Partials:
    """The true adjoint, not the inverse warp; gradients in the transform and the fill value."""
    zero = tf.constant(0, tf.float32)
    fill = rest[1] if len(rest) > 1 else zero
    is_nearest = interpolation == "NEAREST"
    samples = shared(lambda g: _Samples(images, transforms, g, fill_mode))

    @shared
    def shares(g: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Parts of the gradient, and the pixel that each is for; −1 is the fill value."""
        if is_nearest:
            return g, _nearest_pixels(images, transforms, g, fill_mode)
        weights = samples(g).y.weights[:, None] * samples(g).x.weights[None]
        return times(cast(weights, g.dtype)[..., None], _flat(g)), samples(g).pixels

    def by_images(g: tf.Tensor) -> tf.Tensor:
        parts, pixels = shares(g)
        return spread_pixels(parts, pixels, images)

    def by_transforms(g: tf.Tensor) -> tf.Tensor:
        if fill is None and fill_mode == "CONSTANT" and _may_meet_border(samples(g).pixels, g):
            instead = "takes the fill value to be 0. That matters only along the image's border"
            warn_withheld(op_type, "its gradient in the transforms", instead)
        corners = _read(images, samples(g).pixels, zero if fill is None else fill)
        values = tf.reduce_sum(times(corners, _flat(g)), -1)
        return samples(g).pull_back(cast(values, tf.float32))

    def by_fill(g: tf.Tensor) -> tf.Tensor:
        parts, pixels = shares(g)
        return cast(tf.reduce_sum(keep_where(pixels[..., None] < 0, parts)), tf.float32)

    if not images.dtype.is_floating:
        return []
    return [by_images, None if is_nearest else by_transforms, None, by_fill][: 2 + len(rest)]


def _flat(images: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = sizes(images)
    return tf.reshape(images, [batch, height * width, channels])


def _may_meet_border(pixels: tf.Tensor, g: tf.Tensor) -> bool:
    """Whether a sample that has a gradient blends the image with the fill value."""
    if not tf.executing_eagerly():
        return True
    blends = tf.reduce_any(pixels < 0, [0, 1]) & tf.reduce_any(pixels >= 0, [0, 1])
    return bool(tf.reduce_any(blends[..., None] & tf.not_equal(_flat(g), 0)))


def _read(images: tf.Tensor, pixels: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = sizes(images)
    outside = tf.fill([1, channels], cast(fill, images.dtype))
    table = tf.concat([outside, tf.reshape(images, [batch * height * width, channels])], 0)
    return tf.gather_nd(table, pixels[..., None] + 1)


def _nearest_pixels(
    images: tf.Tensor, transforms: tf.Tensor, g: tf.Tensor, fill_mode: str
) -> tf.Tensor:
    """Warping the pixels' numbers shows which are picked, with the kernel's own rounding."""
    batch, height, width, _ = sizes(images)
    picked = _ops.ImageProjectiveTransformV3(
        images=tf.reshape(tf.range(batch * height * width), [batch, height, width, 1]),
        transforms=tf.stop_gradient(transforms),
        output_shape=sizes(g)[1:3],
        fill_value=-1.0,
        interpolation="NEAREST",
        fill_mode=fill_mode,
    )
    return tf.squeeze(picked, -1)


class _Coordinate:
    """One coordinate of every sample, as [transforms, output pixels].

    `pixels` and `weights` stack the pixel before it and the one after. Pixel −1 is outside.
    """

    def __init__(self, value: tf.Tensor, size: Size, fill_mode: str) -> None:
        self.value, extent, fixed = value, as_float(size), tf.stop_gradient(value)
        # The direction is the slope of `at`: −1 in a mirror image, and 0 where it is clamped.
        at, self.direction = _folded(fixed, extent, fill_mode)
        low = tf.floor(at)
        # The same value as `at - low`, and linear in the coordinate.
        fraction = at - low + self.direction * (value - fixed)
        pair = tf.stack([low, low + 1])
        self.pixels = tf.cast(keep_where((pair >= 0) & (pair < extent), pair, -1), tf.int32)
        self.weights = tf.stack([1 - fraction, fraction])


def _folded(at: tf.Tensor, size: tf.Tensor, fill_mode: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The place in the image that stands for a coordinate, and that place's slope."""
    direction, last = tf.constant(1, tf.float32), size - 1
    if fill_mode == "CONSTANT":
        return at, direction
    if fill_mode == "REFLECT":
        at -= 2 * size * tf.floor(at / (2 * size))
        is_mirrored = at >= size
        at, direction = tf.where(is_mirrored, size + last - at, at), 1 - 2 * as_float(is_mirrored)
    elif fill_mode == "WRAP":  # The kernel counts turns of size − 1, and moves by size for each.
        turns = tf.floor(tf.abs(at) / tf.maximum(last, 1))
        at += size * tf.where(at < 0, turns + 1, keep_where(at > last, -turns))
    return tf.minimum(tf.nn.relu(at), last), direction * as_float((at >= 0) & (at < last))


class _Samples:
    """The bilinear samples of a warp. Two leading axes of size 2 run over their corners."""

    def __init__(
        self, images: tf.Tensor, transforms: tf.Tensor, g: tf.Tensor, fill_mode: str
    ) -> None:
        (batch, height, width, _), (_, new_height, new_width, _) = sizes(images), sizes(g)
        numbers = tf.range(new_height * new_width)
        column, row = as_float(numbers % new_width), as_float(numbers // new_width)
        t = tf.unstack(tf.reshape(transforms, [-1, 8, 1]), 8, 1)
        depth = t[6] * column + t[7] * row + 1  # p
        at_infinity = tf.equal(depth, 0)
        depth = replace_where(at_infinity, depth, 1)
        x = _Coordinate((t[0] * column + t[1] * row + t[2]) / depth, width, fill_mode)
        y = _Coordinate((t[3] * column + t[4] * row + t[5]) / depth, height, fill_mode)
        rows, columns = replace_where(at_infinity, y.pixels, -1)[:, None], x.pixels[None]
        pixels = (tf.range(batch)[:, None] * height + rows) * width + columns
        self.pixels = keep_where(tf.minimum(rows, columns) >= 0, pixels, -1)
        self.grid = tf.stack([column, row, tf.ones_like(row)])  # The rows X, Y and 1.
        self.depth, self.x, self.y = depth, x, y

    def pull_back(self, values: tf.Tensor) -> tf.Tensor:
        """The gradient of Σ weights · values in the transform of each image."""
        x, y = self.x, self.y
        by_x = tf.reduce_sum(y.weights * (values[:, 1] - values[:, 0]), 0)
        by_y = tf.reduce_sum(x.weights * (values[1] - values[0]), 0)
        by_x, by_y = times(x.direction / self.depth, by_x), times(y.direction / self.depth, by_y)
        by_depth = -(by_x * x.value + by_y * y.value)
        by_matrix = [tf.matmul(by, self.grid, transpose_b=True) for by in (by_x, by_y, by_depth)]
        return tf.concat(by_matrix, 1)[:, :8]
