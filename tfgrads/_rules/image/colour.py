"""Colour spaces and adjustments.

With the channels in order, the value is the top one, the chroma is C = top − bottom, and the
saturation is C / top. The hue turns by a sixth as t = (middle − bottom) / C goes from 0 to 1.
"""

import tensorflow as tf

from tfgrads._core.ops import over_leading_axes
from tfgrads._core.rules.absorbing import over, times
from tfgrads._core.rules.declare import Partial, Partials, formula, shared
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.placement import computed_once
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._rules.image.hexagon import Sector, Triple, channels


@formula("RGBToHSV", widened=True, stacking=over_leading_axes())
def to_hsv(image: tf.Tensor) -> Partial:
    """Right where a channel is 0 or negative, and for dark or nearly grey colours."""
    sector, (top, middle, bottom) = _in_order(image)

    def partial(g: tf.Tensor) -> tf.Tensor:
        by_hue, by_saturation, by_value = channels(g)
        has_hue, is_lit = top > bottom, top > 0
        chroma, value = keep_where(has_hue, top - bottom, 1), keep_where(is_lit, top, 1)
        by_middle = over(keep_where(has_hue, _signed(sector, by_hue / 6)), chroma)
        by_saturation = over(keep_where(is_lit, by_saturation), value)
        by_top = times(bottom / value, by_saturation) - times((middle - bottom) / chroma, by_middle)
        by_bottom = times((middle - top) / chroma, by_middle) - by_saturation
        return sector.image([by_top + by_value, by_middle, by_bottom])

    return partial


@withheld_formula("HSVToRGB", widened=True, stacking=over_leading_axes())
def to_rgb(image: tf.Tensor) -> Partial:
    """Stock has no gradient. A hue outside [0, 1] is clamped, as the kernel clamps it."""
    hue, saturation, value = channels(image)
    turns = hue * 6
    fixed = computed_once(tf.stop_gradient(turns))
    # On an edge, take the sector that RGBToHSV's rule takes: the round trip is then the identity.
    slack = 8 * epsilon(turns.dtype)  # RGBToHSV rounds the hue.
    number = tf.where(fixed > 3.5, tf.floor(fixed + slack), tf.math.ceil(fixed - slack) - 1)
    number = tf.clip_by_value(number, 0, 5)
    sector, is_clamped = Sector.numbered(number), (fixed < 0) | (fixed > 6)
    along = tf.where(is_clamped, tf.cast(fixed > 6, turns.dtype), turns - number)
    to_top = tf.where(sector.is_rising(), 1 - along, along)  # 1 − t

    def partial(g: tf.Tensor) -> tf.Tensor:
        by_top, by_middle, by_bottom = sector.ranked(channels(g))
        by_turn = times(6 * saturation * value, _signed(sector, by_middle))
        by_hue = replace_where(is_clamped, by_turn)
        by_chroma = -(by_bottom + times(to_top, by_middle))
        by_value = by_top + by_middle + by_bottom + times(saturation, by_chroma)
        return tf.stack([by_hue, times(value, by_chroma), by_value], -1)

    return partial


@formula("AdjustHue", widened=True, stacking=over_leading_axes())
def adjust_hue(image: tf.Tensor, delta: tf.Tensor, out: tf.Tensor) -> Partials:
    """Stock has no rule."""
    # A turn keeps the top and bottom values. The middle one has moved C · along into its sector.
    before, (top, middle, bottom) = _in_order(image)
    chroma, rose = top - bottom, before.is_rising()
    along = tf.where(rose, middle - bottom, top - middle) / keep_where(chroma > 0, chroma, 1)
    turns = 6 * tf.cast(delta, image.dtype)
    whole = tf.floor(tf.stop_gradient(turns))
    whole += tf.cast(along + (turns - whole) > 1, image.dtype)
    after = Sector.numbered((before.number(image.dtype) + whole) % 6)

    # XLA's kernel alone gives a pixel with no positive channel its top value in every channel.
    red, green, blue = channels(computed_once(out))
    is_greyed = (top <= 0) & (chroma > 0) & tf.equal(red, green) & tf.equal(green, blue)

    @shared
    def ranked(g: tf.Tensor) -> Triple:
        by_top, by_middle, by_bottom = after.ranked(channels(g))
        by_top += keep_where(is_greyed, by_middle + by_bottom)
        by_middle, by_bottom = (replace_where(is_greyed, by) for by in (by_middle, by_bottom))
        rises = after.is_rising()
        by_top += replace_where(rises, by_middle)
        return by_top, _signed(after, by_middle), by_bottom + keep_where(rises, by_middle)

    def by_image(g: tf.Tensor) -> tf.Tensor:
        by_top, by_distance, by_bottom = ranked(g)
        by_chroma = times(turns - whole, by_distance)
        by_top += by_chroma + replace_where(rose, by_distance)
        by_bottom -= by_chroma + keep_where(rose, by_distance)
        return before.image([by_top, _signed(before, by_distance), by_bottom])

    return by_image, lambda g: tf.cast(6 * tf.reduce_sum(times(chroma, ranked(g)[1])), delta.dtype)


@formula("AdjustSaturation", widened=True, stacking=over_leading_axes())
def adjust_saturation(image: tf.Tensor, factor: tf.Tensor) -> Partials:
    """Stock has no rule."""
    # The op scales each channel's distance from the top one, at most until the bottom one is 0.
    sector, (top, middle, bottom) = _in_order(image)
    chroma, asked = top - bottom, tf.cast(factor, image.dtype)
    is_grey = (top <= 0) | (asked < 0)
    is_full = ~is_grey & (asked * chroma > top)
    divisor = keep_where(is_full, chroma, 1)
    stretch = replace_where(is_grey, tf.where(is_full, top / divisor, asked))
    ranked = shared(lambda g: sector.ranked(channels(g)))
    by_stretch = shared(lambda g: -times(top - middle, ranked(g)[1]) - times(chroma, ranked(g)[2]))

    def by_image(g: tf.Tensor) -> tf.Tensor:
        by_top, by_middle, by_bottom = ranked(g)
        by_limit = over(keep_where(is_full, by_stretch(g)), divisor)
        by_top += times(1 - stretch, by_middle + by_bottom + by_limit)
        by_middle, by_bottom = times(stretch, by_middle), times(stretch, by_bottom + by_limit)
        return sector.image([by_top, by_middle, by_bottom])

    def by_factor(g: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reduce_sum(replace_where(is_grey | is_full, by_stretch(g))), factor.dtype)

    return by_image, by_factor


@formula("AdjustContrastv2", widened=True, stacking=over_leading_axes())
def adjust_contrast(image: tf.Tensor, factor: tf.Tensor) -> Partials:
    """Older releases have no rule; half means in float32."""
    mean = lambda x: tf.reduce_mean(x, [-3, -2], keepdims=True)
    return (
        lambda g: times(factor, g) + times(1 - factor, mean(g)),
        lambda g: tf.reduce_sum(times(image - mean(image), g)),
    )


def _in_order(image: tf.Tensor) -> tuple[Sector, Triple]:
    sector = Sector.of_colour(*channels(computed_once(image)))
    return sector, sector.ranked(channels(image))


def _signed(sector: Sector, x: tf.Tensor) -> tf.Tensor:
    """x times the direction in which the middle channel moves as the hue grows."""
    return tf.where(sector.is_rising(), x, -x)
