"""The stiff method, against SciPy's Radau and closed forms."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_ivp

from tests.support import modes
from tfgrads import odeint

RATES = np.array([0.04, 3e7, 1e4])
REACTIONS = np.array([[-1.0, 0, 1], [1, -1, -1], [0, 1, 0]])


def robertson(_, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    return [back - slow, slow - fast - back, fast]


def hires(_, y):
    bound = 280 * y[5] * y[7]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6],
        -bound + 1.81 * y[6],
    ]


def van_der_pol(_, y):
    return [y[1], 1000 * (1 - y[0] * y[0]) * y[1] - y[0]]


def radau(f, y0, end, **options):
    return solve_ivp(f, [0, end], y0, "Radau", **{"rtol": 1e-8, "atol": 1e-11, **options}).y[:, -1]


def sensitivities(y0, end):
    """Robertson's state, and its Jacobian in the logarithms of the rates and in y0."""

    def f(t, state):
        y, s = state[:3], state[3:].reshape(3, 6)
        in_y = RATES[:, None] * [[1, 0, 0], [0, 2 * y[1], 0], [0, y[2], y[1]]]
        flows = np.eye(3, 6) * (RATES * [y[0], y[1] ** 2, y[1] * y[2]])[:, None]
        return np.r_[robertson(t, y, RATES), (REACTIONS @ (in_y @ s + flows)).ravel()]

    found = radau(f, np.r_[y0, np.eye(3, 6, 3).ravel()], end)
    return found[:3], found[3:].reshape(3, 6)


def test_robertson_takes_under_1000_steps_and_has_the_gradient_of_its_sensitivity_equations():
    @modes.graph
    def solve(k, y0, end, weights):
        y = odeint(robertson, y0, [0 * end, end], args=(k,), method="stiff", max_steps=999)[-1]
        in_rates, in_y0 = tf.gradients(y, [k, y0], weights)
        return y, tf.concat([in_rates * k, in_y0], 0)

    # To t = 40 the steps are only moderately stiff. From there no transient resolves the start.
    y0 = np.eye(3)[0]
    for start, end in [(y0, 1e5), (y0, 40.0), (sensitivities(y0, 40)[0], 1e3)]:
        state, jacobian = sensitivities(start, end)
        for weights, row in zip(np.eye(3), jacobian, strict=True):
            y, gradient = solve(*(tf.constant(x, tf.float64) for x in (RATES, start, end, weights)))
            np.testing.assert_allclose(y, state, 1e-6)
            np.testing.assert_allclose(gradient, row, 1e-5, 0 if end == 1e5 else 2e-9)


@pytest.mark.parametrize(
    ("f", "y0", "end"), [(van_der_pol, [2, 0], 1000), (hires, [1, *[0] * 6, 0.0057], 321.8122)]
)
def test_values(f, y0, end):
    found = odeint(f, np.array(y0, float), [0, end], method="stiff")[-1]
    np.testing.assert_allclose(found, radau(f, y0, end), 1e-5)


@pytest.mark.parametrize(
    "steps", ["forward graph", pytest.param("reverse reverse", marks=pytest.mark.slow)]
)
def test_a_fast_follower_with_its_jacobian_given(steps):
    def follower(k):
        f = lambda t, y: [-k * y[0], 1e6 * (y[0] - y[1])]
        jacobian = lambda t, y: [[-k, 0], [1e6, -1e6]]
        y0 = np.array([1.0, 0])
        return odeint(f, y0, [0, 1, 2], method="stiff", jacobian=jacobian, max_steps=200)[-1, 1]

    # v(2) = 1e6 exp(−2k) / (1e6 − k).
    value, growth = np.exp(-1.4) / (1 - 0.7e-6), 1 / (1e6 - 0.7) - 2
    found = modes.mix(follower, steps)(tf.constant(0.7, tf.float64))
    np.testing.assert_allclose(found, value * growth ** modes.order_of(steps), 1e-6)


def test_a_stiff_equation_that_depends_on_the_time():
    times = np.linspace(0, 3, 4)
    f = lambda t, y: -1e5 * (y - tf.sin(t)) + tf.cos(t)
    found = odeint(f, 0.0, times.astype("f"), method="stiff", max_steps=100)
    np.testing.assert_allclose(found, np.sin(times), atol=2e-5)
