"""An f that does not show its switches gives a right result, or an error."""

import numpy as np
import pytest
import tensorflow as tf

from tests.solvers.support import double, on
from tests.support import modes
from tfgrads import odeint


def untraceable(f):
    return lambda t, y: f(t, y) + 0 * t.numpy()


def in_a_loop(f):
    return lambda t, y: tf.map_fn(lambda _: f(t, y), tf.zeros([1], y.dtype))[0]


@pytest.mark.parametrize(
    "steps", ["reverse", "forward", pytest.param("reverse reverse", marks=pytest.mark.slow)]
)
def test_python_code_has_derivatives_in_what_it_reads_at_any_time(steps):
    def solve(k):
        late = k * k
        f = lambda t, y: -y * (k + (late * (t - 0.5) ** 3 if t.numpy() > 0.5 else 0))
        return tf.math.log(odeint(f, 1.0, [0, 1])[-1])

    expected = {1: -1 - 4 / 64, 2: -2 / 64}[modes.order_of(steps)]
    np.testing.assert_allclose(modes.mix(solve, steps)(tf.constant(2.0)), expected, 2e-3)


@pytest.mark.every_release
def test_python_code_may_read_a_variable_and_its_errors_are_its_own():
    rate = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        y = odeint(lambda t, y: -rate * y * t.numpy(), 1.0, [0, 1])[-1]
    np.testing.assert_allclose(tape.gradient(y, rate), -np.exp(-1) / 2, 1e-4)
    with pytest.raises(IndexError):
        odeint(lambda t, y: y * [1][int(t.numpy())], 1.0, [0, 2])


def test_python_code_that_has_changed_since_the_solve_is_refused():
    first = rate = double(2)
    with tf.GradientTape() as tape:
        tape.watch(first)
        y = odeint(untraceable(lambda t, y: -rate * y), double(1), [0, 1])
    rate = double(2)
    with pytest.raises(tf.errors.OpError, match="has changed since the solve"):
        tape.gradient(y, first)


HIDDEN = {
    "state, in Python": untraceable(lambda t, y: 1 + 2 * on(y > 1)),
    "slightly, in Python": lambda t, y: tf.cos(t / 9) + (0.001 if y.numpy() > 1 else 0),
    "state, in a loop": in_a_loop(lambda t, y: 1 + 2 * on(y > 1)),
    "argmax": lambda t, y: 3 - 2 * tf.cast(tf.argmax([y, 1]), y.dtype),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_jump_that_cannot_be_located_has_its_value_and_refuses_a_derivative(name):
    solve = lambda y0: odeint(HIDDEN[name], y0, [0, 2])[-1]
    if "slightly" not in name:
        np.testing.assert_allclose(solve(double(0)), 4, 1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be located"):
        modes.reverse(solve)(double(0))


def test_a_hidden_kink_has_a_first_derivative_and_refuses_a_second():
    solve = lambda y0: odeint(lambda t, y: tf.reduce_max([y, 1]), y0, [0, 2])[-1]
    np.testing.assert_allclose(modes.reverse(solve)(double(0)), np.e, 1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be located"):
        modes.mix(solve, "reverse reverse")(double(0))


def stopped(f):
    return lambda t, y: tf.stop_gradient(f(t, y))


@pytest.mark.parametrize(
    "hide", [pytest.param(untraceable, marks=pytest.mark.slow), in_a_loop, stopped]
)
def test_jumps_locates_a_hidden_switch_in_time_unless_two_are_tied(hide):
    def solve(lag):
        f = hide(lambda t, y: on(t > lag))
        return odeint(f, np.zeros(2), [0, 3], jumps=lag)[-1] * [1, 2]

    np.testing.assert_allclose(modes.reverse(solve)(double([2, 1])), [-1, -2], 1e-8)
    with pytest.raises(tf.errors.InvalidArgumentError, match="jumps holds equal times"):
        modes.reverse(solve)(double([1, 1]))


@pytest.mark.parametrize(
    "f",
    [
        lambda t, y: np.float64(50 < t.numpy() < 50.5),
        in_a_loop(lambda t, y: on((t > 50) & (t < 50.5))),
        stopped(lambda t, y: on((t > 50) & (t < 50.5))),
    ],
    ids=["numbers", "loop", "stopped"],
)
def test_a_hidden_pulse(f):
    np.testing.assert_allclose(odeint(f, double(0), [0, 100])[-1], 0.5, 1e-5)


def test_a_narrower_one_is_refused_if_tensors_were_compared():
    f = untraceable(lambda t, y: on((t > 50.1) & (t < 50.101)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"cannot be located.*t = 50\.1"):
        odeint(f, double(0), [0, 100])
    np.testing.assert_allclose(odeint(f, double(0), [0, 100], jumps=[50.1, 50.101])[-1], 1e-3)
