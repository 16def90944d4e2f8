"""The attached rules disagree with their bodies' own gradients, so a bypassed rule shows."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads import _internals
from tfgrads._core.absorbing import times
from tfgrads._core.custom import attach
from tfgrads._core.primitive import derivatives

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
