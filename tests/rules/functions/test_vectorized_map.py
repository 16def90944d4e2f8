"""`tf.vectorized_map` keeps custom gradients."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close

pytestmark = pytest.mark.every_release

X = np.array([[0.5, 1], [1.5, 2], [2.5, 3]])
REVERSE = ["reverse", "reverse graph", "graph reverse", "symbolic graph", "reverse dynamic"]


@tf.custom_gradient
def cube(x):
    """Its body has no gradient, and its rule reads a tensor that its value does not."""
    slope = 3 * x * x
    return tf.stop_gradient(x**3), lambda g: g * slope


def looped(x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, cube(y)), (0, x))[1]


PLACES = {
    "plain": cube,
    "function": modes.graph(cube),
    "branch": lambda x: tf.cond(x[0] > 1, lambda: cube(x), lambda: x**3),
    "loop": looped,
    "map": lambda x: tf.vectorized_map(cube, x),
}


@pytest.mark.parametrize("steps", [*modes.FIRST_ORDER, *modes.SECOND_ORDER, "reverse " * 3])
def test_every_mode(steps):
    expected = [3 * X**2, 6 * X, 6 + 0 * X][modes.order_of(steps) - 1]
    actual = modes.mix(lambda x: tf.vectorized_map(cube, x), steps)(tf.constant(X))
    assert_close(actual, expected, 1e-14)


@pytest.mark.parametrize("steps", REVERSE)
@pytest.mark.parametrize("place", PLACES)
def test_wherever_the_rule_stands(place, steps):
    actual = modes.mix(lambda x: tf.vectorized_map(PLACES[place], x), steps)(tf.constant(X))
    assert_close(actual, 3 * X**2, 1e-14)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_shared_arguments_and_variables_get_the_sum_over_the_rows(runner):
    w, b = tf.Variable(X[0] + 0.2), tf.Variable(X[1])

    @tf.custom_gradient
    def layer(x, b):
        rule = lambda g, variables: ((g, 2 * g), [3 * g * x])
        return tf.round(x * w + b), rule

    @runner
    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.vectorized_map(lambda x: layer(x, b) + cube(w) * x, x)
        return tape.gradient(y, [x, w, b])

    expected = [1 + w**3 + 0 * X, (3 + 3 * w**2) * X.sum(0), np.full(2, 6)]
    assert_close(gradients(tf.constant(X)), expected, 1e-14)


@pytest.mark.parametrize("steps", REVERSE[:3])
def test_the_rule_sees_the_noise_that_each_row_drew(steps):
    @tf.custom_gradient
    def noisy(x):
        noise = tf.random.normal(x.shape, dtype=x.dtype)
        return tf.stop_gradient(x * noise), lambda g: g * noise

    f = lambda x: (y := tf.vectorized_map(noisy, x)) - tf.stop_gradient(y / x) * x
    np.testing.assert_allclose(modes.mix(f, steps)(tf.constant(X)), 0, atol=1e-14)


@pytest.mark.parametrize("steps", REVERSE[:3])
def test_a_constant_with_a_gradient(steps):
    surrogate = tf.custom_gradient(lambda x: (tf.zeros([], x.dtype), lambda g: g * x))
    f = lambda x: tf.vectorized_map(surrogate, x) * [1, 2, 3]
    assert_close(modes.mix(f, steps)(tf.constant(X)), X * [[1], [2], [3]], 0)


@pytest.mark.skipif(not hasattr(tf.keras.ops, "celu"), reason="older Keras has no celu")
@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_our_own_functions(steps):
    root = lambda a: tfgrads.find_root(lambda y: y * y - a, tf.ones_like(a))
    f = lambda a: root(a) + tfgrads.sigmoid(20 * a) + tf.keras.ops.celu(a - 1)
    expected = modes.mix(f, steps)(tf.constant(X))
    assert_close(
        modes.mix(lambda x: tf.vectorized_map(f, x), steps)(tf.constant(X)), expected, 1e-9
    )


def test_no_loop_is_left_and_a_rule_that_is_not_needed_is_not_traced():
    untraceable = tf.custom_gradient(lambda x: (x * x, lambda g: g.numpy()))
    assert_close(tf.vectorized_map(untraceable, tf.constant(X)), X * X, 0)
    traced = modes.mix(lambda x: tf.vectorized_map(cube, x), "reverse graph")
    assert "While" not in str(traced.get_concrete_function(tf.constant(X)).graph.as_graph_def())
