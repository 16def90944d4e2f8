"""The default tolerances have no units."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_ivp

from tests.solvers.support import double, value_and_gradient, ways
from tests.support import modes
from tfgrads import odeint


def kinetics(xp, t, y, k):
    """Transit into a compartment with Michaelis–Menten elimination, which drives an effect."""
    lost = k[1] * y[2] / (0.3 + y[2])
    return xp.stack(
        [-k[0] * y[0], k[0] * (y[0] - y[1]), k[0] * y[1] - lost, y[2] ** 3 * xp.sin(9 * t)]
    )


def reference(k):
    f = lambda t, y: kinetics(np, t, y, k)
    return solve_ivp(f, [0, 4], np.eye(4)[0] + 0j, "DOP853", rtol=1e-12, atol=1e-14).y[2:, -1].sum()


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("forwards", {}),
        ("backwards", {}),
        ("forwards", {"method": "stiff"}),
        ("forwards", {"adjoint": "backsolve"}),
    ],
)
def test_the_units_of_an_entry_do_not_matter(way, options):
    unit, k = tf.Variable(tf.ones([4]), trainable=False), np.array([2, 0.4])

    def solve(k):
        f = lambda t, y: unit * kinetics(tf, t, y / unit, k)
        return tf.reduce_sum(
            (odeint(f, unit * [1, 0, 0, 0], [0, 1, 2, 3, 4], **options)[-1] / unit)[2:]
        )

    run = value_and_gradient(solve, way)
    expected = [reference(k).real, *(reference(k + 1e-20j * x).imag * 1e20 for x in np.eye(2))]
    for units in [[1] * 4, [1e-9] * 4, [1e9] * 4, [1, 1e-9, 1e-12, 1e6], [1e9, 1, 1, 1e-15]]:
        unit.assign(units)
        value, gradient = run(tf.constant(k, tf.float32))
        np.testing.assert_allclose([value, *gradient], expected, 3e-4, err_msg=str(units))


@ways
@pytest.mark.parametrize(
    ("dtype", "end", "rtol"), [(tf.float32, 25, 2e-4), (tf.float64, 100, 2e-5)]
)
def test_an_entry_that_decays_keeps_its_logarithm(way, dtype, end, rtol):
    def solve(k):
        f = lambda t, y: y * [-k[0], 0]
        return tf.math.log(odeint(f, tf.ones([2], dtype), [0, end])[-1, 0])

    np.testing.assert_allclose(
        np.hstack(value_and_gradient(solve, way)(tf.ones([1], dtype))), -end, rtol
    )


def test_a_seed_that_starts_from_0_beside_a_large_entry():
    found = odeint(lambda t, y: [0 * y[0], 1e-12 * y[0] + y[1]], [1.0, 0], [0, 28])[-1, 1]
    np.testing.assert_allclose(found, 1e-12 * np.expm1(28), 2e-4)


def test_a_given_atol_is_absolute():
    found = odeint(lambda t, y: -y, double(1), [0, 100], atol=1e-3, max_steps=50)[-1]
    assert 1e-20 < abs(found) < 1e-2


@pytest.mark.parametrize("method", ["explicit", "stiff"])
def test_entries_that_are_only_rounding_errors_do_not_stall_a_solve(method):
    def f(t, y):
        return [y[1], 1.1 - y[0] - y[1], tf.sin(t) ** 2 + tf.cos(t) ** 2 - 1, y[0] * 3 / 3 - y[0]]

    found = odeint(f, np.zeros(4), [0, 100], method=method, max_steps=1000)[-1]
    np.testing.assert_allclose(found, [1.1, 0, 0, 0], 1e-8, 1e-10)


def test_steps_that_only_a_vanishing_entry_asks_for_do_not_count():
    f = lambda t, y: y * [-1e6, -1]
    found = odeint(f, np.ones(2), [0, 1], method="stiff", max_steps=700)[-1]
    np.testing.assert_allclose(found, [0, np.exp(-1)], 1e-7, 1e-300)


@ways
def test_a_bump_that_shows_at_one_of_the_times_is_not_stepped_over(way):
    def solve(x):
        f = lambda t, y: x[0] * tf.exp(-(((t - 50) / x[1]) ** 2) / 2)
        return odeint(f, double(0), np.linspace(0, 100, 101))[-1]

    run = value_and_gradient(solve, way)
    for height, width in [(1, 2), (0, 2), (1e-15, 2), (1, 0.01), (0, 0.01)]:
        expected = np.sqrt(2 * np.pi) * np.array([height * width, width, height])
        np.testing.assert_allclose(np.hstack(run(double([height, width]))), expected, 2e-6)


def test_a_smooth_forcing_costs_no_steps_for_its_times():
    times = np.linspace(0, 1, 2000)
    found = modes.graph(lambda: odeint(lambda t, y: tf.cos(t), double(0), times, max_steps=20))()
    np.testing.assert_allclose(found, np.sin(times), atol=2e-8)
