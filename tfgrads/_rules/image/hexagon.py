"""The hexagon of hues (Smith, "Color gamut transform pairs", SIGGRAPH 1978).

In each of its six sectors the channels keep one order: top, middle and bottom. The middle one
rises from the bottom to the top in an even sector, and falls back in an odd one.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

Triple = Sequence[tf.Tensor]


def channels(image: tf.Tensor) -> Triple:
    return tf.unstack(image, 3, -1)


@dataclasses.dataclass(frozen=True)
class Sector:
    """Each pixel's sector, as the order of its channels. On an edge it is one of the two."""

    red_over_green: tf.Tensor
    green_over_blue: tf.Tensor
    red_over_blue: tf.Tensor

    @classmethod
    def of_colour(cls, red: tf.Tensor, green: tf.Tensor, blue: tf.Tensor) -> "Sector":
        """Of equal channels the earlier counts as the greater, as in stock's rule."""
        return cls(red >= green, green >= blue, red >= blue)

    @classmethod
    def numbered(cls, number: tf.Tensor) -> "Sector":
        """From 0, between red and yellow, to 5."""
        return cls((number < 1) | (number > 3), number < 3, (number < 2) | (number > 4))

    def number(self, dtype: tf.DType) -> tf.Tensor:
        count = tf.cast(self.red_over_green, dtype) + tf.cast(self.red_over_blue, dtype)
        return tf.where(self.green_over_blue, 2 - count, 3 + count)

    def is_rising(self) -> tf.Tensor:
        return tf.equal(tf.equal(self.red_over_green, self.green_over_blue), self.red_over_blue)

    def ranked(self, colour: Triple) -> Triple:
        """Top, middle and bottom, from red, green and blue."""
        return _swapped(colour, self._swaps())

    def image(self, ranked: Triple) -> tf.Tensor:
        """The inverse of `ranked`, which is also its adjoint."""
        return tf.stack(_swapped(ranked, self._swaps()[::-1]), -1)

    def _swaps(self) -> list[tuple[int, tf.Tensor]]:
        """An insertion sort: the place of each pair of neighbours, and whether it stays."""
        blue_is_bottom = self.green_over_blue & self.red_over_blue
        blue_is_not_top = self.green_over_blue | self.red_over_blue
        return [(0, self.red_over_green), (1, blue_is_bottom), (0, blue_is_not_top)]


def _swapped(triple: Triple, swaps: list[tuple[int, tf.Tensor]]) -> Triple:
    triple = list(triple)
    for i, stays in swaps:
        orders = (triple[i], triple[i + 1]), (triple[i + 1], triple[i])
        triple[i : i + 2] = (tf.raw_ops.Select(condition=stays, x=x, y=y) for x, y in orders)
    return triple
