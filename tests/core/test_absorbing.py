"""A selection absorbs, any other zero times infinity is loud, and the conventions between."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads._core.rules import tangents

INF, NAN = np.inf, np.nan
MODES = ["reverse", "forward", "reverse graph", "reverse xla", "reverse unranked"]
log, relu = tf.math.log, tf.nn.relu


def derivative(f, x, steps="reverse"):
    return np.asarray(modes.mix(f, steps)(tf.constant([x], tf.float32)))[0]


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
    "clipped": (lambda x: tf.clip_by_value(log(x), -5, 5), 0, 0),
    "masked": (lambda x: tf.cast(x > 0, x.dtype) * x**0.25, 0, 0),
    "no_nan": (lambda x: tf.math.multiply_no_nan(log(x), tf.zeros([1])), 0, 0),
    "xlogy": (lambda x: tf.math.xlogy(tf.zeros([1]), tf.sqrt(x)), 0, 0),
    "logistic overflow": (lambda x: 1 / (1 + tf.exp(-x)), -100, 0),
    "tanh of an overflow": (lambda x: tf.tanh(tf.exp(x)), 100, 0),
    "sigmoid of an overflow": (lambda x: tf.sigmoid(2 * tf.sinh(x)), 100, 0),
}


@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize("name", ABSORBED)
def test_selections_kinks_and_bounded_overflows_absorb(name, steps):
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


ACCIDENTS = {
    "exp(log x)": (lambda w: tf.exp(log(w)), 0),
    "mixture": (lambda w: tf.reduce_logsumexp([log(3 * w), tf.zeros([1])], 0), 0),
    "softplus": (lambda x: log(1 + tf.exp(x)), 100),
    "cross entropy": (lambda x: log(1 - tf.sigmoid(x)), 30),
    "log of softmax": (lambda x: log(tf.nn.softmax([x[0], 0]))[:1], -200),
    "Chebyshev": (lambda c: tf.cos(2 * tf.acos(c)), 1),
    "root of an underflow": (lambda x: tf.exp(x) ** 0.25, -120),
}


@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize("name", ACCIDENTS)
def test_a_zero_that_arithmetic_made_is_loud_beside_a_selection_or_not(name, steps):
    f, x = ACCIDENTS[name]
    kept = lambda x: tf.where(x > -1000, f(x), 0)
    dropped = lambda x: tf.where(x < -1000, f(x), 2 * x)
    assert not np.isfinite([derivative(f, x, steps), derivative(kept, x, steps)]).any()
    assert derivative(dropped, x, steps) == 2


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "graph reverse", "reverse xla"])
def test_a_factor_selects_only_if_it_is_not_differentiated(steps):
    f = lambda x, m: m * x**0.25
    zero = tf.zeros([1])
    assert modes.mix(f, steps)(zero, tf.zeros([1])) == 0
    assert np.isnan(modes.mix(lambda x: f(x, x), steps)(zero))


def test_a_zero_among_the_output_gradients_selects():
    x = tf.constant([0.0, 4.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(log(x))
    assert tape.gradient(y, x, tf.constant([0.0, 1.0]))[0] == 0


@pytest.mark.parametrize("length", [3, tangents._LONGEST_PAST + 3])
def test_forward_mode_remembers_which_zeros_were_dropped(length):
    def f(x):
        y = tf.where([True, False], tf.square(x), 0)
        for _ in range(length):
            y = tf.sin(y)
        return log(y)

    np.testing.assert_array_equal(modes.forward(f)(tf.zeros([2])), [NAN, 0])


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


def matern(x):
    r = tf.sqrt(3 * tf.square(x))
    return (1 + r) * tf.exp(-r)


@pytest.mark.parametrize("steps", modes.SECOND_ORDER)
def test_a_smooth_function_written_through_a_kink_has_no_wrong_second_derivative(steps):
    assert derivative(matern, 1e-2, steps) == pytest.approx(-3, rel=0.05)
    variance = lambda x: tf.math.reduce_std(tf.concat([x, [1.0]], 0), keepdims=True) ** 2
    for f, x, exact in [(matern, 0, -3), (variance, 1, 0.5)]:
        found = derivative(f, x, steps)
        assert not np.isfinite(found) or found == pytest.approx(exact)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("runner", [modes.eager, modes.graph, modes.xla])
def test_pairwise_distances_with_a_zero_diagonal_are_right(runner, order):
    points = tf.constant([0.0, 1.0, 3.0], tf.float64)
    gaps = points[:, None] - points
    kernel = lambda scale: tf.reduce_sum(tf.exp(-tf.sqrt(tf.square(gaps * scale))))
    found = runner(modes.mix(kernel, "reverse " * order))(tf.constant(0.5, tf.float64))
    distances = abs(gaps.numpy())
    assert float(found) == pytest.approx(np.sum((-distances) ** order * np.exp(-distances / 2)))


def test_a_zero_made_by_cancellation_absorbs_in_forward_mode_only():
    f = lambda x: tf.sqrt(x * x - 2 * x + 1)
    assert derivative(f, 1, "forward") == 0
    assert np.isnan(derivative(f, 1))


def test_matmul_is_out_of_reach():
    def norm(root):
        return lambda x: root(tf.matmul(x[None], x[:, None]))

    assert np.isnan(derivative(norm(tf.sqrt), 0))
    assert derivative(norm(tfgrads.sqrt_with_finite_grads), 0) == 0
