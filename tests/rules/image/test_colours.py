import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.linear import assert_gradient, pulled_back
from tests.support.row import uniform
from tests.table.colours import COLOURS, HSV
from tests.table.images import traced

image, SINGLES = tf.image, COLOURS.astype("f")
# Every kind of tie among the channels, with black and the greys.
TIES = np.array(list(itertools.product([0, 0.25, 0.75], repeat=3)), "f")[None]
UPSTREAM = uniform(*TIES.shape).astype("f")


@pytest.mark.parametrize("delta", [-0.93, -0.2, 0.02, 0.16, 0.55])
def test_hues_that_cross_any_number_of_sectors(delta):
    assert_gradient(lambda x: image.adjust_hue(x, delta), SINGLES, 1e-3, 1e-3)
    assert_gradient(lambda delta: image.adjust_hue(SINGLES, delta), delta, 1e-3, 1e-3)


@pytest.mark.parametrize("factor", [-0.5, 0.3, 1.3, 4.0])
def test_saturations_up_to_full_and_down_to_grey(factor):
    x = np.concatenate([SINGLES, -SINGLES[:, :, :1], SINGLES[:, :, :1] - 0.35], 2)
    assert_gradient(lambda x: image.adjust_saturation(x, factor), x, 1e-3, 1e-3)
    assert_gradient(lambda factor: image.adjust_saturation(x, factor), factor, 1e-3, 1e-3)


@pytest.mark.parametrize(
    "x",
    [COLOURS - COLOURS.min(-1, keepdims=True), COLOURS - 0.35, -COLOURS, COLOURS * 1e-7],
    ids=["a channel at 0", "a negative channel", "all negative", "dark"],
)
def test_conversion_to_hsv(x):
    assert_gradient(image.rgb_to_hsv, x, 1e-6 * abs(x).max(), 1e-7)


def test_hues_outside_the_circle_are_clamped():
    assert_gradient(traced(image.hsv_to_rgb), HSV * [3, 1, 1] - [1, 0, 0], 1e-6, 1e-7)


def test_ties_keep_stocks_choices():
    args = [tf.constant(TIES + 0.125)]
    with tfgrads.enabled(False):
        expected = pulled_back(image.rgb_to_hsv, args, UPSTREAM)
    assert_close(pulled_back(image.rgb_to_hsv, args, UPSTREAM), expected, 1e-5)


@pytest.mark.parametrize(
    ("f", "is_smooth"),
    [
        (lambda x: image.adjust_hue(x, 0), np.full(27, True)),
        (lambda x: image.adjust_saturation(x, 1), TIES[0].any(1)),
        (traced(lambda x: image.hsv_to_rgb(image.rgb_to_hsv(x))), TIES[0].std(1) > 0),
    ],
    ids=["hue", "saturation", "round trip"],
)
def test_an_identity_has_the_identitys_gradient_at_ties(f, is_smooth):
    x = tf.constant(TIES)
    [actual] = pulled_back(f, [x], UPSTREAM)
    assert_close(actual.numpy()[0, is_smooth], UPSTREAM[0, is_smooth], 1e-5)
    assert np.isfinite(modes.mix(lambda x: f(x) ** 2, "reverse reverse")(x)).all()


@pytest.mark.parametrize(
    "f",
    [image.rgb_to_hsv, traced(image.hsv_to_rgb), lambda x: image.adjust_saturation(x, 1.3)],
    ids=["to hsv", "to rgb", "saturation"],
)
def test_the_third_order(f):
    assert_gradient(modes.mix(lambda x: f(x) ** 2, "reverse reverse"), SINGLES[0, :1], 1e-3, 3e-3)


def test_a_masked_pixel_that_is_nan_reaches_no_parameter():
    x, g = SINGLES.copy(), np.ones_like(SINGLES)
    g[0, 0, 0] = 0
    for adjust in (image.adjust_hue, image.adjust_saturation):
        x[0, 0, 0] = 0.5
        expected = pulled_back(adjust, [tf.constant(x), tf.constant(0.3)], g)
        x[0, 0, 0] = np.nan
        assert_close(pulled_back(adjust, [tf.constant(x), tf.constant(0.3)], g), expected, 1e-6)


@pytest.mark.parametrize("steps", ["reverse", "reverse xla", "xla reverse", "forward xla"])
def test_a_hue_turn_where_no_channel_is_positive(steps):
    """XLA's kernel makes such a pixel grey, and the other does not."""
    pixel, direction = np.array([[[-0.2, -0.5, -0.9]]], "f"), np.array([1, 3, -2], "f")
    f = lambda t: tf.reduce_sum(tf.image.adjust_hue(pixel + t * direction, 0.2) * [1, 2, 4])
    run = modes.xla(f) if "xla" in steps else f
    expected = (run(tf.constant(0.01)) - run(tf.constant(-0.01))) / 0.02
    np.testing.assert_allclose(modes.mix(f, steps)(tf.constant(0.0)), expected, 1e-4)
