"""Doses into y′ = −k y, whose solution is a sum of exponentials."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.solvers.support import double, on, value_and_gradient, ways
from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import odeint
from tfgrads._solvers.ode.equation import UserCode

TIMES = np.array([0, 1, 2, 3.0])
WEIGHTS = np.array([1, 2, 3, 4.0])


def dosed(x, **options):
    """x holds three times, the rate, and the amount that dose i is i + 1 times."""
    apply = lambda i, y: y + x[4] * tf.cast(i + 1, y.dtype)
    y = odeint(lambda t, y: -x[3] * y, double(0.5), TIMES, impulses=(x[:3], apply), **options)
    return tf.reduce_sum(WEIGHTS * y * y)


def exact(x):
    since = TIMES[:, None] - x[:3]
    doses = on((since >= 0) & (x[:3] >= 0)) * [1, 2, 3] * tf.exp(-x[3] * since)
    y = 0.5 * tf.exp(-x[3] * TIMES) + x[4] * tf.reduce_sum(doses, 1)
    return tf.reduce_sum(WEIGHTS * y * y)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("forwards", {}),
        ("backwards", {}),
        ("forwards", {"method": "stiff"}),
        pytest.param("backwards", {"method": "stiff"}, marks=pytest.mark.slow),
        pytest.param("forwards", {"adjoint": "backsolve"}, marks=pytest.mark.slow),
    ],
)
def test_doses_in_any_order_tied_at_outputs_and_outside(way, options):
    run = value_and_gradient(lambda x: dosed(x, **options), way)
    for at in [[2.5, 0.3, 1.2], [1.5, 1.5, 1.5], [0, 0, 1], [3, 2, 3], [-1, 4, 1]]:
        x = double([*at, 0.7, 2])
        assert_close(run(x), tfgrads.value_and_gradient(exact, x), 1e-6)


@pytest.mark.parametrize("runner", ["graph", "xla"])
def test_the_hessian_with_ties_at_the_start_and_at_the_end(runner):
    hessian = modes.mix(lambda x: tfgrads.hessian(dosed, x), runner)
    for at in [[0, 0, 1], [3, 1.5, 3]]:
        x = double([*at, 0.7, 2])
        np.testing.assert_allclose(hessian(x), tfgrads.hessian(exact, x), 1e-6, 1e-9)


@pytest.mark.slow
def test_the_third_derivative_in_a_time():
    def solve(at):
        return odeint(lambda t, y: -y, double(1), [0, 2], impulses=(at, lambda i, y: y * y))[-1]

    np.testing.assert_allclose(
        modes.mix(solve, "reverse reverse forward")(double(0.5)), -np.exp(-2.5), 1e-6
    )


@ways
def test_tied_impulses_act_in_their_order_and_may_throw_a_switch(way):
    def solve(x):
        apply = lambda i, y: tf.where(tf.equal(i, 0), y + x[1], 2 * y)
        return odeint(
            lambda t, y: 1 + 2 * on(y > 3), double(0), [0, 2], impulses=([x[0], x[0]], apply)
        )[-1]

    value, gradient = value_and_gradient(solve, way)(double([1, 1]))
    np.testing.assert_allclose([value, *gradient], [7, -1, 2], 1e-9)


def test_a_hundred_doses_are_traced_once_and_each_has_all_of_max_steps():
    amounts = tf.Variable(np.linspace(1, 2, 100))
    at = 2 * np.arange(100.0)

    def apply(i, y):
        return {**y, "gut": y["gut"] + amounts[i]}

    def f(t, y):
        return {"gut": -2 * y["gut"], "blood": 2 * y["gut"] - y["blood"] / 100}

    @modes.graph
    def solve():
        with tf.GradientTape() as tape:
            y = odeint(
                f,
                {"gut": double(0), "blood": double(0)},
                [0, 200],
                impulses=(at, apply),
                max_steps=200,
            )
            last = y["blood"][-1]
        return tape.gradient(last, amounts)

    with mock.patch.object(UserCode, "apply", autospec=True, side_effect=UserCode.apply) as traced:
        np.testing.assert_allclose(
            solve(), (np.exp((at - 200) / 100) - np.exp(2 * (at - 200))) * 2 / 1.99, 1e-6
        )
    assert traced.call_count == 1


def test_an_output_is_after_a_dose_that_only_rounding_sets_apart():
    add = lambda i, y: y + 1
    found = odeint(lambda t, y: 0 * y, 0.0, tf.constant([0, 0.7, 1]), impulses=([0.7], add))
    np.testing.assert_array_equal(found, [0, 1, 1])
    found = odeint(lambda t, y: 0 * y, double(0), [1, 0.3, 0], impulses=([0.1 * 3, 1, 0.2], add))
    np.testing.assert_array_equal(found, [1, 2, 3])
    np.testing.assert_array_equal(odeint(lambda t, y: y, 0.0, [0, 1], impulses=([], add)), [0, 0])


def test_eagerly_apply_may_index_a_list():
    def solve(amount):
        amounts = [amount, 3 * amount]
        return odeint(
            lambda t, y: -y, double(0), [0, 2], impulses=([1, 2], lambda i, y: y + amounts[i])
        )[-1]

    np.testing.assert_allclose(modes.reverse(solve)(double(1)), np.exp(-1) + 3, 1e-7)


@pytest.mark.parametrize(
    ("impulses", "error", "message"),
    [
        ([1.0], TypeError, "impulses must be a pair"),
        (([1.0], None), TypeError, "impulses must be a pair"),
        (([1.0], lambda i, y: y[0]), ValueError, r"apply\(i, y\) has shape"),
        (([np.nan], lambda i, y: y), tf.errors.InvalidArgumentError, "an impulse is NaN"),
        (([1.0], lambda i, y: y / 0), tf.errors.InvalidArgumentError, "NaN or infinite.*t = 1"),
    ],
)
def test_bad_impulses(impulses, error, message):
    with pytest.raises(error, match=message):
        odeint(lambda t, y: y, [1.0, 2.0], [0, 2], impulses=impulses)
