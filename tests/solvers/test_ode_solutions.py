"""Values and first derivatives, against closed forms."""

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from tests.solvers.support import double
from tests.support import modes
from tfgrads import odeint

ADJOINTS = ["direct", "backsolve"]
MATRIX = np.array([[-0.3, 2.0], [-1.5, 0.1]])


def gradients(f, *variables):
    def run(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = f(*tensors)
        return y, tape.gradient(y, [*tensors, *variables])

    return run


def differences(f, point):
    """The gradient of a NumPy function in each of its arrays."""

    def slope(which, unit):
        moved = lambda h: [x + h * unit if i == which else x for i, x in enumerate(point)]
        return (f(*moved(1e-6)) - f(*moved(-1e-6))) / 2e-6

    units = [np.eye(x.size).reshape(x.size, *x.shape) for x in point]
    return [np.reshape([slope(i, u) for u in units[i]], x.shape) for i, x in enumerate(point)]


@pytest.mark.parametrize(
    ("runner", "adjoint"),
    [
        ("", "direct"),
        ("", "backsolve"),
        pytest.param("dynamic", "direct", marks=pytest.mark.slow),
        ("dynamic", "backsolve"),
        ("xla", "direct"),
        pytest.param("xla", "backsolve", marks=pytest.mark.slow),
    ],
)
def test_gradients_reach_everything_in_a_linear_system(adjoint, runner):
    layer = keras.layers.Dense(2, use_bias=False, dtype="float64")
    layer.build((None, 2))
    layer.set_weights([MATRIX])

    def loss(y0, times, rate, scale):
        closed_over = scale**2
        f = lambda t, y, rate: rate * closed_over * layer(y)
        states = odeint(f, y0, times, args=(rate,), adjoint=adjoint)
        return tf.reduce_sum(tf.sin(states))

    def exact(y0, times, rate, scale, matrix):
        flows = [scipy.linalg.expm((t - times[0]) * rate * scale**2 * matrix) for t in times]
        return np.sin(y0 @ flows).sum()

    run = modes.mix(gradients(loss, layer.kernel), runner)
    rising, falling, repeated = [0.2, 0.5, 0.51, 1.5], [1, 0.3, -0.2, -0.5], [0, 0, 0.7, 0.7]
    for times in [rising, falling, repeated, [2.0] * 4] if runner else [falling]:
        point = list(map(np.array, ([[1.0, -0.5]], times, 0.7, 1.2, MATRIX)))
        value, found = run(*map(double, point[:-1]))
        np.testing.assert_allclose(value, exact(*point), atol=1e-7)
        for gradient, expected in zip(found, differences(exact, point), strict=True):
            np.testing.assert_allclose(gradient, expected, atol=3e-6)


@pytest.mark.parametrize("dtype", [tf.float32, pytest.param(tf.float64, marks=pytest.mark.slow)])
def test_a_fast_relaxation_at_default_settings(dtype):
    def solve(k, end):
        f = lambda t, y: -k * (y - tf.sin(t))
        return odeint(f, tf.zeros([], dtype), [0 * end, end])[-1]

    slope = modes.mix(solve, "reverse graph")
    for end in [1.0, 2.0, 5.0, 20.0]:  # The last takes several blocks of checkpoints.
        k = 20 + 1e-20j
        exact = (k * (k * np.sin(end) - np.cos(end) + np.exp(-k * end)) / (k * k + 1)).imag * 1e20
        found = slope(tf.constant(20, dtype), tf.constant(end, dtype))
        np.testing.assert_allclose(found, exact, rtol=1e-3)


def test_a_solution_at_rest_has_the_derivatives_of_its_neighbours():
    solve = lambda y0: odeint(lambda t, y: tf.linalg.matvec(MATRIX.astype("f"), y), y0, [0, 3])[-1]
    expected = scipy.linalg.expm(3 * MATRIX).sum(0)
    np.testing.assert_allclose(modes.reverse(solve)(tf.zeros([2])), expected, rtol=1e-3)


@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_nested_states_of_mixed_dtypes(adjoint, either_switch):
    def solve(rate):
        y0 = {"wave": tf.constant([1j, 2]), "rest": (tf.ones([2, 1]), tf.zeros([0]))}

        def f(t, y):
            rest = tuple(-tf.cast(rate, tf.float32) * x for x in y["rest"])
            return {"wave": tf.complex(0 * rate, rate) * y["wave"], "rest": rest}

        states = odeint(f, y0, [0, 0.5, 1], adjoint=adjoint)
        assert [x.shape for x in tf.nest.flatten(states)] == [(3, 2, 1), (3, 0), (3, 2)]
        decayed = tf.cast(states["rest"][0][-1, 0, 0], tf.float64)
        return tf.math.real(states["wave"][-1, 0]) + decayed

    expected = -np.cos(0.8) - np.exp(-0.8)
    np.testing.assert_allclose(modes.reverse(solve)(double(0.8)), expected, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "rtol"), [(tf.float16, 5e-3), (tf.bfloat16, 4e-2)])
def test_half_precision(dtype, rtol):
    solve = lambda y0: odeint(f=lambda t, y: -t * y, y0=y0, times=[0, 1])[-1]
    found, [slope] = gradients(solve)(tf.constant(2, dtype))
    assert found.dtype == slope.dtype == dtype
    np.testing.assert_allclose([float(found) / 2, float(slope)], np.exp(-0.5), rtol)


def test_many_times_cost_no_steps_and_one_time_is_the_start():
    times = np.linspace(0, 1, 200)
    states = odeint(lambda t, y: [y[1], -y[0]], [0.0, 1.0], double(times), max_steps=20)
    np.testing.assert_allclose(states[:, 0], np.sin(times), atol=2e-8)
    np.testing.assert_array_equal(odeint(lambda t, y: y, 3.0, [1.0]), [3])


@pytest.mark.parametrize(("adjoint", "runner"), [("backsolve", ""), ("direct", "autograph")])
def test_a_field_with_a_python_branch_in_time(adjoint, runner):
    def f(t, y):
        if t < 0.5:
            return y
        return -2 * y

    def solve(end):
        return odeint(f, double(1), [double(0), end], adjoint=adjoint, max_steps=10**9)[-1]

    slope = tf.function(modes.reverse(solve)) if runner else modes.reverse(solve)
    np.testing.assert_allclose(slope(double(1)), -2 * np.exp(-0.5), rtol=1e-5)


def test_backsolve_keeps_what_f_closed_over_and_ignores_the_scale_of_the_loss():
    first = rate = double(2)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(first)
        y = odeint(lambda t, y: -rate * y, double(1), [0, 1], adjoint="backsolve")[-1]
    rate = double(5)
    for scale in [1e-30, 0, np.nan]:
        found = tape.gradient(y, first, double(scale))
        np.testing.assert_allclose(found, -scale * np.exp(-2), rtol=1e-7)


def test_backsolve_has_tolerances_of_its_own():
    def error(**tolerances):
        f = lambda t, y: (y - t) ** 2 + 1
        solve = lambda y0: odeint(f, y0, [0, 2], adjoint="backsolve", **tolerances)[-1]
        return abs(modes.reverse(solve)(double(0.3)) / 6.25 - 1)

    assert error() < 1e-7 < 1e-5 < error(adjoint_rtol=1e-2, adjoint_atol=1e-2) < 0.1


def test_an_empty_state():
    assert odeint(lambda t, y: -y, tf.zeros([0, 3]), [0, 1]).shape == (2, 0, 3)
