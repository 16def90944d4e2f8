"""The attached rules disagree with their bodies' own gradients, so a bypassed rule shows."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads import _internals
from tfgrads._core.primitives.attach import attach
from tfgrads._core.primitives.elementwise import derivatives, elementwise_primitive
from tfgrads._core.primitives.linear import linear_pair
from tfgrads._core.rules.absorbing import times

X, Y = np.array([0.3, -0.4]), np.array([0.5, 0.2])


def exponential(orders, x, y):
    """The derivatives of exp(2x + 3y), in ops that have no gradient."""
    return tf.stop_gradient(2.0 ** orders[0] * 3.0 ** orders[1] * tf.exp(2 * x + 3 * y))


tower = derivatives(exponential)


def by_primitive(x, y):
    return tower((0, 0), x, y)


def by_attach(x, y):
    def pullback(inputs, upstream):
        return [k * by_attach(*inputs) * upstream[0] for k in (2, 3)]

    return attach(lambda x, y: [exponential((0, 0), x, y)], [x, y], pullback)[0]


def by_registered_rule(x, y):
    return tf.raw_ops.Atan2(x=x, y=y)


def rule_made_of_primitives(op, g):
    y, x = op.inputs
    return times(tower((0, 1), x, y), g), times(tower((1, 0), x, y), g)


@pytest.mark.parametrize("steps", modes.FIRST_ORDER + modes.SECOND_ORDER)
@pytest.mark.parametrize("f", [by_primitive, by_attach, by_registered_rule])
def test_rule_holds_in_every_mix_of_modes(f, steps):
    if steps == "jacobian reverse":
        pytest.skip("the gradient of a vectorized map differentiates the body")
    factor = 2 if steps in modes.FIRST_ORDER else 6
    with tfgrads.override({"Atan2": rule_made_of_primitives}):
        actual = modes.mix(f, steps, [0, 1])(tf.constant(X), tf.constant(Y))
    np.testing.assert_allclose(actual, factor * np.exp(2 * X + 3 * Y), 1e-13)


@pytest.mark.parametrize("f", [by_primitive, by_attach])
def test_saved_model_stores_the_rule(f, tmp_path):
    args = tf.constant(X), tf.constant(Y)
    loaded = modes.saved_and_loaded(modes.reverse(f), args, tmp_path)
    np.testing.assert_allclose(modes.reverse(loaded, 1)(*args), 6 * np.exp(2 * X + 3 * Y), 1e-13)


def test_only_watched_partials_are_computed():
    asked = []
    spy = derivatives(lambda orders, x, y: asked.append(orders) or exponential(orders, x, y))
    for differentiate in (modes.reverse, modes.forward):
        differentiate(lambda x, y: spy((0, 0), x, y), 1)(tf.constant(X), tf.constant(Y))
    assert set(asked) == {(0, 0), (0, 1)}


def test_registry_forgets_the_rules_of_dead_graphs():
    gc.collect()
    tfgrads.disable()
    before = set(_internals.gradient_entries())
    modes.mix(by_primitive, "reverse graph")(tf.constant(X), tf.constant(Y))
    tfgrads.disable()
    gc.collect()
    assert set(_internals.gradient_entries()) <= before


@pytest.mark.parametrize(
    ("value", "x", "error"),
    [(tf.square, [1 + 2j], TypeError), (tf.reduce_sum, [1.0, 2.0], ValueError)],
)
def test_elementwise_primitive_refuses_other_functions(value, x, error):
    with pytest.raises(error, match="use attach"):
        elementwise_primitive(value, lambda x: lambda g: g)(tf.constant(x))


def from_its_output(x):
    """exp(2x), in a body that has no gradient and a rule that never computes it."""
    compute = lambda x: [tf.stop_gradient(tf.exp(2 * x))]
    slope = lambda known, g: [2 * known[1] * g[0]]
    return attach(compute, [x], slope, reads_outputs=True)[0]


@pytest.mark.parametrize("steps", [*modes.SECOND_ORDER, "reverse forward reverse graph"])
def test_rule_reads_its_output(steps):
    if steps == "jacobian reverse":
        pytest.skip("the gradient of a vectorized map differentiates the body")
    actual = modes.mix(from_its_output, steps)(tf.constant(X))
    np.testing.assert_allclose(actual, 2 ** modes.order_of(steps) * np.exp(2 * X), 1e-13)


def test_output_is_computed_once_at_any_order_of_a_saved_model(tmp_path):
    loaded = modes.saved_and_loaded(from_its_output, [tf.constant(X)], tmp_path)
    third = modes.mix(loaded, "reverse reverse reverse graph")
    np.testing.assert_allclose(third(tf.constant(X)), 8 * np.exp(2 * X), 1e-13)
    traced = modes.mix(from_its_output, "reverse reverse reverse graph")
    graph = traced.get_concrete_function(tf.constant(X)).graph
    assert [op.type for op in graph.get_operations()].count("Exp") == 1


@pytest.mark.parametrize("steps", ["reverse reverse", "reverse forward", "forward reverse graph"])
def test_linear_pair_holds_at_second_order(steps):
    matrix = np.array([[1.0, 2.0], [3.0, 5.0], [7.0, 11.0]])
    product = lambda flip: lambda x, m: tf.stop_gradient(tf.linalg.matvec(m, x, flip))
    apply, _ = linear_pair(product(False), product(True))
    loss = lambda x: tf.reduce_sum(apply(x, tf.constant(matrix)) ** 2) / 2
    np.testing.assert_allclose(modes.mix(loss, steps)(tf.constant(X)), (matrix.T @ matrix).sum(0))
