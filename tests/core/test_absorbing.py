"""An exact zero absorbs, every other infinity stays, and what that costs."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads._core.rules.absorbing import over, times

INF, NAN = np.inf, np.nan
MODES = ["reverse", "forward", "reverse graph", "reverse xla", "reverse unranked"]
RUNNERS = {"eager": lambda f: f, **modes.RUNNERS}
SPECIAL = np.array([0, -0.0, 2, -3, INF, -INF, NAN])
log, relu = tf.math.log, tf.nn.relu


def derivative(f, x, steps="reverse"):
    return np.asarray(modes.mix(f, steps)(tf.constant([x], tf.float32)))[0]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_product_and_quotient_of_every_pair_of_special_values(dtype, runner):
    slope, g = np.meshgrid(SPECIAL, SPECIAL)
    with np.errstate(all="ignore"):
        product = np.where((slope == 0) | (g == 0), 0, slope * g).astype(dtype)
        quotient = np.where(np.isinf(slope) | (g == 0), 0, g / slope).astype(dtype)
    both = RUNNERS[runner](lambda slope, g: (times(slope, g), over(g, slope)))
    for operands in ((slope, g), (slope[:1], g), (slope, g[:, :1])):
        results = both(*(tf.constant(x, dtype) for x in operands))
        np.testing.assert_allclose(results, [product, quotient], rtol=1e-3 * (dtype == "float16"))


ABSORBED = {
    "unused log": (lambda x: tf.where(x > 0, log(x), 2 * x), 0, 2),
    "unused NaN": (lambda x: tf.where(x > 0, x * tf.sqrt(x), 2 * x), -1, 2),
    "unused overflow": (lambda x: tf.where(x < 20, log(1 + tf.exp(x)), x), 200, 1),
    "unused quotient": (lambda x: tf.where(x != 0, tf.sin(x) / x, 1 + x), 0, 1),
    "norm": (lambda x: tf.sqrt(x * x), 0, 0),
    "rectified": (lambda x: tf.sqrt(relu(x)), -1, 0),
    "capped": (lambda x: tf.sqrt(6 - tf.nn.relu6(x)), 7, 0),
    "floored": (lambda x: tf.sqrt(tf.maximum(x, 0)), -1, 0),
    "times zero": (lambda x: tf.sqrt(x * 0), 1, 0),
    "over infinity": (lambda x: tf.sqrt(1 / log(x)), INF, 0),
    "log of infinity": (lambda x: tf.square(log(x)), INF, 0),
    "underflow": (lambda x: tf.sqrt(tf.exp(x)), -200, 0),
}


@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize("name", ABSORBED)
def test_a_zero_absorbs_from_either_side(name, steps):
    f, x, expected = ABSORBED[name]
    assert derivative(f, x, steps) == expected


KEPT = {
    "steep": (tf.sqrt, 0, INF),
    "undefined": (tf.sqrt, -1, NAN),
    "pole": (lambda x: 1 / x, 0, -INF),
    "overflow": (lambda x: relu(tf.tanh(x)) * 1e30 * (x + 1e30), 1, INF),
    "NaN input": (lambda x: x * tf.exp(x), NAN, NAN),
}


@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize("name", KEPT)
def test_every_other_infinity_and_nan_stays(name, steps):
    f, x, expected = KEPT[name]
    np.testing.assert_equal(derivative(f, x, steps), expected)


@pytest.mark.parametrize("steps", modes.SECOND_ORDER)
def test_a_hessian_passes_through_zero_gradients_and_slopes(steps):
    f = lambda x: tf.square(tf.exp(x) - 1) + tf.square(x / (2 + x)) + x * tf.sin(x)
    assert derivative(f, 0, steps) == pytest.approx(2 + 0.5 + 2)


@pytest.mark.parametrize(
    ("f", "x", "finite_but_wrong"),
    [
        (lambda w: tf.exp(log(w)), 0, 0),
        (lambda x: log(1 + tf.exp(x)), 100, 0),
        (lambda x: log(1 - tf.sigmoid(x)), 30, 0),
    ],
)
def test_the_price_is_a_finite_gradient_where_the_limit_differs(f, x, finite_but_wrong):
    assert derivative(f, x) == finite_but_wrong
    with tfgrads.enabled(absorb_zeros=False):
        assert np.isnan(derivative(f, x))


@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize(
    ("f", "slope"), [(tf.sqrt, 0.25), (tf.math.rsqrt, -1 / 16), (tf.math.reciprocal, -1 / 16)]
)
def test_without_absorption_zeros_still_absorb_where_they_do_on_stock(f, slope, steps):
    masked = lambda w: tf.where(w > 0, f(w), 0)
    with tfgrads.enabled(absorb_zeros=False):
        if steps != "forward":  # There the selection comes last.
            assert [derivative(masked, w, steps) for w in (-4, 0)] == [0, 0]
        assert derivative(masked, 4, steps) == pytest.approx(slope)


def test_a_matern_hessian_at_distance_zero_gets_the_kinks_convention():
    def matern(x):
        r = tf.sqrt(3 * tf.square(x))
        return (1 + r) * tf.exp(-r)

    assert derivative(matern, 0, "reverse reverse") == 0
    assert derivative(matern, 1e-2, "reverse reverse") == pytest.approx(-3, rel=0.05)


def test_a_zero_made_by_cancellation_absorbs_in_forward_mode_only():
    f = lambda x: tf.sqrt(x * x - 2 * x + 1)
    assert derivative(f, 1, "forward") == 0
    assert np.isnan(derivative(f, 1))


def test_matmul_is_out_of_reach():
    def norm(root):
        return lambda x: root(tf.matmul(x[None], x[:, None]))

    assert np.isnan(derivative(norm(tf.sqrt), 0))
    assert derivative(norm(tfgrads.sqrt_with_finite_grads), 0) == 0
