import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads import odeint

MAX_STEPS = 150
# For the field below: its weights, the times, the cause and the time reached.
FAILURES = [
    ([1, 0, 0], [0, 0.5, 2], "blows up", (0.999, 1.001)),
    ([0, 1, 0], [0, 0.5, 2], "NaN", (0.999, 1)),
    ([0, 0, np.nan], [3, 4, 5], "NaN", (3, 3)),
    ([0, 0, 1e3], [0, 1, 2], "too many steps", (0.01, 0.5)),
    ([0, 0, 1], [1, 3, 2], "unsorted", (1, 1)),
    ([0, 0, 1], [1, np.nan, 2], "unsorted", (1, 1)),
    ([0, 0, 1], [1, 2, np.inf], "unsorted", (1, 1)),
]


def value_and_gradients(weights, times, adjoint="direct"):
    def f(t, y):
        return weights[0] * y**2 + tf.sqrt(1 - weights[1] * t) * weights[1] - weights[2] * (y - t)

    with tf.GradientTape() as tape:
        tape.watch([weights, times])
        states = odeint(f, 1.0, times, max_steps=MAX_STEPS, adjoint=adjoint)
        early = states[1]
    return states, *tape.gradient(early, [weights, times])


@pytest.mark.parametrize("runner", [pytest.param("", marks=pytest.mark.slow), "graph"])
def test_errors_name_the_cause_and_the_time_reached(runner):
    run = modes.mix(value_and_gradients, runner)
    for weights, times, cause, (earliest, latest) in FAILURES:
        with pytest.raises(tf.errors.InvalidArgumentError, match=cause) as error:
            run(tf.constant(weights, tf.float32), tf.constant(times, tf.float32))
        reached = re.search(r"time reached is t =[\[\] ]*([\d.e-]+)", error.value.message)[1]
        assert earliest <= float(reached) <= latest


@pytest.mark.parametrize("adjoint", [pytest.param("direct", marks=pytest.mark.slow), "backsolve"])
def test_under_xla_the_result_and_its_gradients_are_nan(adjoint):
    run = modes.xla(lambda *x: value_and_gradients(*x, adjoint))
    for weights, times, *_ in FAILURES:
        results = run(tf.constant(weights, tf.float32), tf.constant(times, tf.float32))
        assert all(np.isnan(x).all() for x in results)
    assert all(
        np.isfinite(x).all() for x in run(tf.constant([0, 0, 1.0]), tf.constant([0, 1, 2.0]))
    )


def test_backsolve_refuses_a_way_back_that_leaves_the_trajectory():
    def solve(damping):
        van_der_pol = lambda t, y: [y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]]
        return odeint(van_der_pol, [0.5, 0.0], [0, 30], adjoint="backsolve")[-1, 0]

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"backward solve.*(drift|blows up)"):
        modes.mix(solve, "reverse graph")(tf.constant(1.0))


def test_a_variable_assigned_before_the_gradient_is_refused():
    rate = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = odeint(lambda t, y: -rate * y, 1.0, [0, 1], adjoint="backsolve")
    rate.assign(2.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="was assigned"):
        tape.gradient(y, rate)


def test_only_backsolve_needs_an_f_that_can_be_traced():
    def solve(y0, adjoint):
        return odeint(lambda t, y: t.numpy() * y, y0, [0, 1], adjoint=adjoint)[-1]

    np.testing.assert_allclose(modes.reverse(solve)(tf.ones([]), "direct"), np.exp(0.5), 1e-4)
    with pytest.raises(TypeError, match="can trace"):
        modes.reverse(solve)(tf.ones([]), "backsolve")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": None}, TypeError, "f must be callable"),
        ({"f": lambda t, y: y[0]}, ValueError, r"f\(t, y\) has shape"),
        ({"f": lambda t, y: None}, TypeError, "must return a slope"),
        ({"f": lambda t, y: tf.cast(y, tf.float64)}, TypeError, r"f\(t, y\) is float64"),
        ({"y0": {"a": tf.constant(1)}}, TypeError, r"y0\['a'\] must have a float"),
        ({"y0": ()}, ValueError, "y0 must hold"),
        ({"times": 1.0}, ValueError, "times must be a vector"),
        ({"times": []}, ValueError, "times must be a vector"),
        ({"args": tf.ones([2])}, TypeError, "args must be a tuple"),
        ({"rtol": -1}, ValueError, "rtol must be finite"),
        ({"adjoint_atol": "1"}, TypeError, "adjoint_atol must be a number"),
        ({"rtol": 0, "atol": 0}, ValueError, "must not both be 0"),
        ({"max_steps": 0}, ValueError, "max_steps must be a positive integer"),
        ({"adjoint": "reverse"}, ValueError, "adjoint must be"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        odeint(**{"f": lambda t, y: y, "y0": [1.0, 2.0], "times": [0, 1], **change})
