"""Smooth functions that are written with kinks, at those kinks and around them."""

import functools
import itertools

import keras
import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, oracle
from tests.support.compare import assert_close

tnp = tf.experimental.numpy
pytestmark = [pytest.mark.every_release, pytest.mark.usefixtures("keras_in_double")]


def cross_entropy(y, z, weight):
    return (1 - y) * mp.log1p(mp.exp(z)) + weight * y * mp.log1p(mp.exp(-z))


def kaiser(beta):
    return sum(
        mp.besseli(0, beta * mp.sqrt(1 - mp.mpf(k) ** 2 / 4)) for k in range(-2, 3)
    ) / mp.besseli(0, beta)


TIES = [(0.7, 0.7), (0, 0), (-3, 2), (30, -5)]
LEGS = [(1, 1), (-2, 2), (0, 3), (-4, 0), (1, 1e-9)]
# A function, its definition, and points of which the first is the one that stock has wrong.
FUNCTIONS = {
    "cross entropy": (
        tf.nn.weighted_cross_entropy_with_logits,
        cross_entropy,
        [(0.3, 0, 3), (1, 0, 3), (0, 40, 2), (1, -40, 2)],
    ),
    "sinc": (tnp.sinc, mp.sincpi, [(0,), (1e-9,), (0.2499,), (0.2501,), (-1.3,)]),
    "tanh": (tf.tanh, mp.tanh, [(0,), (1e-12,), (0.7,)]),
    "logaddexp": (tnp.logaddexp, lambda x, y: mp.log(mp.exp(x) + mp.exp(y)), TIES),
    "logaddexp2": (tnp.logaddexp2, lambda x, y: mp.log(2**x + 2**y, 2), TIES),
    "hypot": (tnp.hypot, mp.hypot, LEGS),
    "kaiser": (
        lambda beta: tf.reduce_sum(tf.signal.kaiser_window(5, beta, beta.dtype)),
        kaiser,
        [(0,), (2,), (40,)],
    ),
}
FUNCTIONS |= {
    f"keras {name}": (getattr(keras.ops, name), *FUNCTIONS[name][1:])
    for name in ("sinc", "logaddexp", "logaddexp2", "hypot")
    if hasattr(keras.ops, name)
}


def check(name, steps, wrt, point, dtype=tf.float64, rtol=1e-11):
    f, exact, _ = FUNCTIONS[name]
    args = [tf.constant(x, dtype) for x in point]
    expected = float(oracle.derivative(exact, wrt, *(float(x) for x in args)))
    is_rounding = abs(expected) < 1e-25 or (len(wrt) == 3 and abs(expected) < 1e-3)
    actual = modes.mix(f, steps, wrt)(*args)
    assert_close(actual, expected, rtol, rtol * is_rounding, f"{wrt} at {point}")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_partial_to_third_order(name):
    points = FUNCTIONS[name][2]
    for order, point in itertools.product((1, 2, 3), points):
        for wrt in itertools.combinations_with_replacement(range(len(point)), order):
            check(name, "reverse " * order, wrt, point)


@pytest.mark.parametrize("steps", [*modes.FIRST_ORDER, *modes.SECOND_ORDER])
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "keras" not in name])
def test_every_mode(name, steps):
    point = FUNCTIONS[name][2][0]
    check(name, steps, [min(1, len(point) - 1)] * modes.order_of(steps), point)


@pytest.mark.parametrize(("dtype", "rtol"), [(tf.float32, 1e-5), (tf.float16, 4e-3)])
@pytest.mark.parametrize("name", ["cross entropy", "sinc", "logaddexp", "hypot"])
def test_narrower_dtypes(name, dtype, rtol):
    point = FUNCTIONS[name][2][0]
    for order in (1, 2):
        check(name, "reverse " * order, [min(1, len(point) - 1)] * order, point, dtype, rtol)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_taylor_mode(name):
    f, exact, [point, *_] = FUNCTIONS[name]
    xs = [tf.constant(x, tf.float64) for x in point]
    g = lambda last: f(*xs[:-1], last)
    expected = oracle.derivative(exact, [len(point) - 1] * 3, *point)
    actual = tfgrads.directional_derivatives(g, xs[-1], tf.ones_like(xs[-1]), 3)[-1]
    assert_close(actual, float(expected), 1e-11, 1e-14)


def test_float64_tanh_keeps_the_tails_that_stock_has():
    x = tf.constant([25.0, -300], tf.float64)
    with tfgrads.enabled(False):
        expected = modes.reverse(tf.tanh)(x)
    assert_close(modes.reverse(tf.tanh)(x), expected, 1e-14, scale=0)


@pytest.mark.skipif(not hasattr(keras.ops, "celu"), reason="older Keras has no celu")
@pytest.mark.parametrize("steps", modes.FIRST_ORDER)
def test_celu(steps):
    x, alpha = tf.constant([-np.inf, -1, 0, 2], tf.float64), tf.constant(0.5, tf.float64)
    actual = modes.mix(functools.partial(keras.activations.celu, alpha=0.5), steps)(x)
    assert_close(actual, np.array([0, np.exp(-2), 1, 1]), 1e-15)
    in_alpha = modes.mix(lambda x, alpha: tf.reduce_sum(keras.ops.celu(x, alpha)), steps, [1])
    assert_close(in_alpha(x, alpha), 3 * np.exp(-2) - 2, 1e-15)


@pytest.mark.skipif(not hasattr(keras.ops, "fmod"), reason="older Keras has no fmod")
def test_fmod():
    x, y = tf.constant([0.0, 7, -7]), tf.constant([2.0, 2, 2])
    assert modes.reverse(keras.ops.fmod)(x, y).numpy().tolist() == [1, 1, 1]
    assert modes.reverse(keras.ops.fmod, 1)(x, y).numpy().tolist() == [0, -3, 3]


def test_a_classifier_that_starts_at_zero():
    bias, weight = tf.Variable([0.0, 0, 0]), tf.Variable(5.0)
    with tf.GradientTape() as tape:
        loss = tf.nn.weighted_cross_entropy_with_logits(
            labels=[1.0, 0, 1], logits=bias, pos_weight=weight
        )
    assert_close(
        tape.gradient(loss, [bias, weight]), [np.array([-2.5, 0.5, -2.5]), 2 * np.log(2)], 1e-6
    )


def test_infinities_and_the_origin_keep_finite_slopes():
    x, y = tf.constant([-np.inf, -np.inf, 1, np.inf]), tf.constant([-np.inf, 0, -np.inf, 0])
    assert modes.reverse(tnp.logaddexp)(x, y).numpy().tolist() == [0.5, 0, 1, 1]
    x, y = tf.constant([0, np.inf, 1, 3]), tf.constant([0, 1, np.inf, 4])
    assert_close(modes.reverse(tnp.hypot)(x, y), np.array([0, 0, 0, 0.6]), 1e-6)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "reverse reverse"])
@pytest.mark.parametrize("name", ["cross entropy", "sinc", "logaddexp", "hypot"])
def test_what_a_selection_drops_gets_zero(name, steps):
    f, _, [point, *_] = FUNCTIONS[name]
    masked = lambda x: tf.where([True, False], f(*[x] * len(point)), 0)
    assert modes.mix(masked, steps)(tf.constant([0.5, np.nan]))[1] == 0


@pytest.mark.parametrize("steps", [*modes.SECOND_ORDER, "reverse " * 3])
@pytest.mark.parametrize("x", [[1.0, 2, 4], [3.0, 3, 3]])
def test_moments(x, steps):
    """Of (x₀ + t, x₁, x₂) the variance is quadratic in t, with a second derivative of 4 / 9."""
    variance = lambda t: tf.nn.moments(np.array(x) + t * np.eye(3)[0], [0])[1]
    actual = modes.mix(lambda t: (1 + t) * variance(t), steps)(tf.constant(0, tf.float64))
    slope = 2 / 3 * (x[0] - np.mean(x))
    assert_close(actual, {2: 4 / 9 + 2 * slope, 3: 4 / 3}[modes.order_of(steps)], 1e-14)


@pytest.mark.parametrize(
    "layer", ["LayerNormalization", "BatchNormalization", "GroupNormalization"]
)
def test_normalization_layers(layer):
    layer = getattr(keras.layers, layer)(**({"groups": 2} if "Group" in layer else {}))
    x = tf.constant(np.random.default_rng(0).normal(size=(3, 4)))
    report = tfgrads.testing.check_gradients(
        lambda x: layer(x, training=True), x, modes=["reverse"]
    )
    assert report.ok, report


@pytest.mark.skipif(not hasattr(keras.ops, "celu"), reason="older Keras has no celu")
def test_per_example_gradients_through_a_rule_need_no_loop_unless_they_are_differentiated():
    w, xs = tf.Variable([1.0, -2]), tf.constant([[0.0, 1], [-1, 0]] * 20)
    gradients = lambda: tfgrads.per_example_gradients(
        lambda x: tf.reduce_sum(keras.ops.celu(w * x) ** 2), w, xs
    )
    graph = modes.graph(gradients).get_concrete_function().graph
    assert "While" not in {op.type for op in graph.get_operations()}  # A stateless one is pruned.
    second = lambda f: modes.reverse(lambda _: f())(w)
    assert_close(second(modes.graph(gradients)), second(gradients), 1e-6)
