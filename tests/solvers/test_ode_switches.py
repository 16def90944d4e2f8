"""Switches in time and in the state, against closed forms."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad, solve_ivp

import tfgrads
from tests.solvers.support import double, on, value_and_gradient, ways
from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import odeint


def lagged(lag, **options):
    """Each of three subjects gains 1 a time after its lag, and 5 after the time 1."""
    f = lambda t, y: on(t > lag[:3]) + 5 * on(t >= 1)
    return odeint(f, np.zeros(3), [0, 1, 3], **options)[-1] * [1, 2, 3]


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("forwards", lambda lag: {}),
        ("backwards", lambda lag: {"jumps": [lag, 1.0]}),
        ("forwards", lambda lag: {"method": "stiff", "jumps": lag}),
        pytest.param("backwards", lambda lag: {"method": "stiff"}, marks=pytest.mark.slow),
        pytest.param("forwards", lambda lag: {"adjoint": "backsolve"}, marks=pytest.mark.slow),
    ],
)
def test_tied_lags_each_get_their_own_gradient(way, options):
    run = value_and_gradient(lambda lag: lagged(lag, **options(lag)), way)
    for lag in [[1, 1, 1], [2, 2, 0.5], [0, 0, 1]]:
        value, gradient = run(double(lag))
        np.testing.assert_allclose(value, (13 - np.array(lag)) * [1, 2, 3], 1e-9)
        np.testing.assert_allclose(gradient, [-1, -2, -3], 1e-9)


@tf.function(autograph=False)
def traced_pulse(t, start, width):
    return on((t > start) & (t < start + width))


def branches(t, start, width):
    return tf.cond(t < start, lambda: double(0), lambda: on(t - width < start))


def looked_up(t, start, width):
    place = tf.searchsorted(tf.stack([start, start + width]), t[None])[0]
    return tf.gather(double([0, 1, 0]), place)


# Each is 1 for a time `width` after `start`, and else 0.
PULSES = {
    "call": traced_pulse,
    "branches": branches,
    "looked up": looked_up,
    "distance": lambda t, start, width: on(tf.abs(t - start - width / 2) < width / 2),
    "parabola": lambda t, start, width: on((t - start) * (t - start - width) < 0),
    "bell": lambda t, start, width: on(tf.exp(-((2 * (t - start) / width - 1) ** 2)) > np.exp(-1)),
    "signs": lambda t, start, width: (tf.sign(t - start) - tf.sign(t - start - width)) / 2,
    "remainder": lambda t, start, width: on((t - start) % 200 < width),
    "quotient": lambda t, start, width: on(
        tf.equal(tf.clip_by_value((t - start) / width, -1, 1) // 1, 0)
    ),
}


@pytest.mark.every_release
@pytest.mark.parametrize("name", ["call", "branches"])
def test_switches_inside_functions_are_found(name):
    solve = lambda x: odeint(lambda t, y: PULSES[name](t, x, 0.01) * t, double(0), [0, 100])[-1]
    np.testing.assert_allclose(modes.reverse(solve)(double(50)), 0.01, 1e-8)


@pytest.mark.parametrize("name", list(PULSES)[2:])
def test_no_pulse_is_stepped_over(name):
    def solve(x):
        return odeint(lambda t, y: PULSES[name](t, x[0], x[1]) * t, double(0), [0, 100])[-1]

    value, gradient = value_and_gradient(solve)(double([50, 0.01]))
    np.testing.assert_allclose([value, *gradient], [0.50005, 0.01, 50.01], 1e-8)


def test_a_pulse_of_a_few_roundings_keeps_its_width_and_time_may_run_backwards():
    edges = tf.constant([50, 50.0001])
    f = lambda t, y: tf.cast((t >= edges[0]) & (t < edges[1]), t.dtype)
    np.testing.assert_allclose(odeint(f, 0.0, [100, 0])[-1], edges[0] - edges[1], 1e-6)


def test_the_narrow_crests_of_a_wave():
    solve = lambda level: odeint(lambda t, y: on(tf.sin(t) > level), double(0), [0, 100])[-1]
    expected = 32 * np.arccos(0.999), -32 / np.sqrt(1 - 0.999**2)
    np.testing.assert_allclose(value_and_gradient(solve)(double(0.999)), expected, 1e-8)


@ways
@pytest.mark.parametrize("method", ["explicit", pytest.param("stiff", marks=pytest.mark.slow)])
def test_switches_in_the_state_tied_or_not(way, method):
    def solve(x):
        f = lambda t, y: tf.where(y > x[3], double(3), double(1))
        return odeint(f, x[:3], [0, 2], method=method)[-1]

    value, gradient = value_and_gradient(solve, way)(double([0, 0, 0.5, 1]))
    np.testing.assert_allclose([*value, *gradient], [4, 4, 5.5, 3, 3, 3, -6], 1e-8)


# From x to the time 2. The results are the value and the slope at x = 0.
IN_THE_STATE = {
    "written twice": (lambda y: on(y <= 1) + 3 * on(y - 1 > 0), 4, 3),
    "to rest": (lambda y: on(y < 1), 1, 0),
    "through a kink": (lambda y: 1 + 2 * on(tf.nn.relu(y - 1) > 0), 4, 3),
    "stairs": (lambda y: tf.floor(y + 0.5) + 0.5, 1.5 + 2.5 / 3, 5),
    "thin band": (lambda y: 1 - 0.999 * on(tf.abs(y - 1) < 1e-4), 2 - 0.1998, 1),
    "edge of a domain": (
        lambda y: tf.where(y < 1, 1 + (1 - y) ** 1.5, double(2)),
        5 - 2 * quad(lambda u: 1 / (1 + u**1.5), 0, 1)[0],
        1,
    ),
}


@pytest.mark.parametrize("name", IN_THE_STATE)
def test_kinds_of_switch_in_the_state(name):
    f, *expected = IN_THE_STATE[name]
    found = value_and_gradient(lambda x: odeint(lambda t, y: f(y), x, [0, 2])[-1])(double(0))
    np.testing.assert_allclose(found, expected, 2e-6, 1e-9)


def test_a_branch_that_is_undefined_before_its_time():
    def solve(lag):
        return odeint(lambda t, y: tf.where(t > lag, 1.5 * (t - lag) ** 0.5, 0), 0 * lag, [0, 5])[
            -1
        ]

    np.testing.assert_allclose(value_and_gradient(solve)(double(1)), [8, -3], 1e-5)


def growth_after_threshold(x):
    """y′ = 1 until y = x₀, and then y′ = x₁ y. So y(2) = x₀ exp(x₁ (2 − x₀))."""
    return odeint(lambda t, y: tf.where(y > x[0], x[1] * y, 1), double(0), [0, 2])[-1]


@pytest.mark.parametrize(
    ("solve", "exact"),
    [
        (growth_after_threshold, lambda x: x[0] * tf.exp(x[1] * (2 - x[0]))),
        (
            lambda x: odeint(lambda t, y: x[1] * tf.nn.relu(t - x[0]), double(0), [0, 2])[-1],
            lambda x: x[1] * (2 - x[0]) ** 2 / 2,
        ),
        (
            lambda x: odeint(lambda t, y: tf.maximum(y, x[0]), x[1] - 1, [0, 2])[-1],
            lambda x: x[0] * tf.exp(1 + (x[1] - 1) / x[0]),
        ),
    ],
    ids=["jump", "kink in time", "kink in the state"],
)
@pytest.mark.parametrize("way", ["forwards", pytest.param("backwards", marks=pytest.mark.slow)])
def test_second_derivatives_across_jumps_and_kinks(solve, exact, way):
    x, v = double([0.7, 1.3]), double([1, -2])
    found = value_and_gradient(
        lambda x: modes.reverse(solve)(x) * tf.pad(v, [[0, x.shape[0] - 2]]), way
    )(x)
    assert_close(found[1], tfgrads.hvp(exact, x, v), 1e-6)


@pytest.mark.every_release
def test_a_custom_gradient_beside_a_switch():
    @tf.custom_gradient
    def square(x):
        slope = 2 * x
        return x * x, lambda g: g * slope

    solve = lambda x: odeint(lambda t, y: square(t * x) * on(t > x), double(0), [0, 3])[-1]
    np.testing.assert_allclose(value_and_gradient(solve)(double(2)), [76 / 3, 28 / 3], 1e-8)


CONTINUOUS = {
    "leaky": lambda x: tf.where(x > 0, x, x / 10),
    "gate": lambda x: (x - 0.5) * tf.cast(x >= 0.5, x.dtype),
    "elu": lambda x: tf.where(x <= 0, tf.exp(x) - 1, x),
    "huber": lambda x: tf.where(tf.abs(x) < 1, x * x / 2, tf.abs(x) - 0.5),
    "guarded root": lambda x: tf.where(x > 0, x * tf.sqrt(tf.where(x > 0, x, 1)), 0),
    "orifice": lambda x: tf.sign(x) * tf.abs(x) ** 1.5,
    "relu": tf.nn.relu,
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_f_is_not_stopped_at_each_of_its_kinks(name):
    calls = tf.Variable(0)

    def f(t, y):
        calls.assign_add(1)
        return tf.stack([tf.ones_like(y[0]), CONTINUOUS[name](y[0])])

    odeint(f, np.stack([np.linspace(-2, 0, 5000), np.ones(5000)]).astype("f"), [0, 3])
    assert calls < 2000


@pytest.mark.parametrize("runner", ["", "xla"])
def test_chattering_is_refused(runner):
    solve = modes.mix(lambda y0: odeint(lambda t, y: -tf.sign(y), y0, [0, 2])[-1], runner)
    if runner:
        assert np.isnan(solve(double(1)))
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"chattering.*t = 1"):
            solve(double(1))
    np.testing.assert_allclose(solve(double(3)), 1)


def test_one_switch_in_two_disguises_has_its_value_and_refuses_a_derivative():
    solve = lambda y0: odeint(lambda t, y: 3 * on(y > 1) + on(2 * y <= 2), y0, [0, 2])[-1]
    np.testing.assert_allclose(solve(double(0)), 4, 1e-9)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one stops the other"):
        modes.reverse(solve)(double(0))


@pytest.mark.parametrize(
    "steps", ["reverse dynamic", "reverse xla", "forward graph", "xla reverse", "symbolic session"]
)
def test_modes(steps):
    solve = lambda lag: odeint(lambda t, y: on(t > lag) * (1 + on(y > 1)), 0 * lag, [0, 3])[-1]
    np.testing.assert_allclose(modes.mix(solve, steps)(double([1, 1, 2.5])), [-2, -2, -1], 1e-8)


@pytest.mark.parametrize("way", ["forwards", "backwards"])
def test_the_rules_may_be_off(way):
    with tfgrads.enabled(False):
        found = value_and_gradient(growth_after_threshold, way)(double([1, 2]))[1]
    np.testing.assert_allclose(found, np.exp(2) * np.array([-1, 1]), 1e-7)


@pytest.mark.slow
def test_a_relu_network_against_differences():
    random = np.random.default_rng(0)
    inner, outer, y0 = (random.normal(size=x) / 2 for x in [(4, 16), (16, 4), (20, 4)])
    direction = random.normal(size=y0.shape)

    def loss(y0):
        y = odeint(lambda t, y: tf.nn.relu(y @ inner) @ outer / 4, y0, [0, 1])[-1]
        return tf.reduce_sum(y * y)

    gradient = modes.mix(loss, "reverse graph")(double(y0))
    product = modes.graph(lambda x: tfgrads.hvp(loss, x, direction))(double(y0))
    exact = lambda h: np.sum(
        solve_ivp(
            lambda t, y: (np.maximum(y.reshape(20, 4) @ inner, 0) @ outer / 4).ravel(),
            [0, 1],
            (y0 + h * direction).ravel(),
            rtol=1e-12,
            atol=1e-13,
        ).y[:, -1]
        ** 2
    )
    below, here, above = map(exact, (-1e-3, 0, 1e-3))
    np.testing.assert_allclose(np.sum(gradient * direction), (above - below) / 2e-3, 2e-3)
    np.testing.assert_allclose(np.sum(product * direction), (above - 2 * here + below) / 1e-6, 2e-4)
