"""Forward mode, higher orders and SavedModels, on y′ = (y − t)² + 1."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads import odeint
from tfgrads._solvers.ode import forward

Y0, END = 0.3, 2.0
POINT = tf.constant(Y0, tf.float64), tf.constant(END, tf.float64)
GAP = 1 - Y0 * END
# The solution is t + y0 / (1 − y0 t). These are its derivatives, by the arguments they are in.
DERIVATIVES = {
    (0,): 1 / GAP**2,
    (1,): 1 + Y0**2 / GAP**2,
    (0, 0): 2 * END / GAP**3,
    (0, 1): 2 * Y0 / GAP**3,
    (1, 1): 2 * Y0**3 / GAP**3,
}


def solver(adjoint="direct", one=1):
    f = lambda t, y: (y - t) ** 2 + one
    return lambda y0, end: odeint(f, y0, [0 * end, end], adjoint=adjoint)[-1]


@pytest.mark.parametrize(
    ("steps", "wrt", "adjoint"),
    [
        ("reverse", (0,), "direct"),
        pytest.param("forward", (1,), "direct", marks=pytest.mark.slow),
        ("reverse reverse", (1, 1), "direct"),
        pytest.param("forward xla", (1,), "direct", marks=pytest.mark.slow),
        ("symbolic session", (0,), "direct"),
        pytest.param("reverse graph reverse", (0, 1), "direct", marks=pytest.mark.slow),
        pytest.param("reverse forward", (0, 0), "backsolve", marks=pytest.mark.slow),
        pytest.param("jacobian graph", (0,), "direct", marks=pytest.mark.slow),
    ],
)
def test_derivatives(steps, wrt, adjoint):
    found = modes.mix(solver(adjoint), steps, wrt)(*POINT)
    np.testing.assert_allclose(found, DERIVATIVES[wrt], rtol=1e-5)


def test_a_saved_model_keeps_the_gradient_in_a_variable(tmp_path):
    module = tf.Module()
    module.one = tf.Variable(1, dtype=tf.float64)
    module.solve = tf.function(solver(one=module.one))
    module.solve.get_concrete_function(*POINT)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with tfgrads.enabled(False), tf.GradientTape() as tape:
        y = loaded.solve(*POINT)
    # A nudge to y at t reaches the end multiplied by ((1 − y0 t) / GAP)².
    expected = (1 - GAP**3) / (3 * Y0 * GAP**2)
    np.testing.assert_allclose(tape.gradient(y, loaded.one), expected, rtol=1e-6)


def test_a_custom_gradient_in_f_may_open_a_tape():
    @tf.custom_gradient
    def square(x):
        return x * x, lambda g: g * modes.reverse(tf.square)(x)

    solve = lambda y0: odeint(lambda t, y: square(y - t) + 1, y0, [0, END], adjoint="backsolve")[-1]
    np.testing.assert_allclose(modes.reverse(solve)(POINT[0]), DERIVATIVES[0,], rtol=1e-6)


@pytest.mark.every_release
def test_a_hessian_in_few_parameters_takes_one_solve():
    def solve(x):
        f = lambda t, y: (y - t) ** 2 + 1
        return odeint(f, x[0], [0, x[1]])[-1]

    with mock.patch.object(forward, "solve", wraps=forward.solve) as traced:
        found = modes.graph(lambda x: tfgrads.hessian(solve, x))(tf.stack(POINT))
    expected = [[DERIVATIVES[tuple(sorted((i, j)))] for j in range(2)] for i in range(2)]
    np.testing.assert_allclose(found, expected, 1e-5)
    assert traced.call_count == 1


def test_a_gradient_in_few_parameters_is_differentiated_in_many():
    weights = tf.Variable(np.full(100, 0.01))

    def slope(y0):
        f = lambda t, y: -tf.reduce_sum(weights) * y * y
        return tfgrads.value_and_gradient(lambda y0: odeint(f, y0, [0, 1])[-1], y0)[1]

    with tf.GradientTape() as tape:
        found = modes.graph(slope)(POINT[0])
    np.testing.assert_allclose(found, (1 + Y0) ** -2, 1e-7)
    np.testing.assert_allclose(tape.gradient(found, weights), -2 * Y0 / (1 + Y0) ** 3, 1e-6)


def test_a_variable_assigned_before_a_later_derivative_is_refused():
    rate = tf.Variable(1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = odeint(lambda t, y: -rate * tf.sqrt(y), 9.0, [0, 1])
        slope = inner.gradient(y, rate)
    rate.assign(2.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="was assigned"):
        outer.gradient(slope, rate)


def test_a_complex_parameter():
    solve = lambda c: tf.math.imag(odeint(lambda t, y: c * y, np.complex128(1), [0, 1])[-1])
    expected = 1j * np.conj(np.exp(0.3 + 1j))
    np.testing.assert_allclose(modes.reverse(solve)(tf.constant(0.3 + 1j)), expected, 1e-7)


def test_an_op_whose_gradient_has_none_is_swept_backwards():
    """Stock's gradient of a resize has no gradient, which forward mode would need."""

    def solve(k):
        f = lambda t, y: -tf.image.resize(k * y, [2, 2], "bicubic")
        return odeint(f, tf.ones([2, 2, 1]), [0, 1])[-1, 0, 0]

    with tfgrads.enabled(False):
        np.testing.assert_allclose(modes.reverse(solve)(tf.ones([])), -np.exp(-1), 1e-4)


def test_few_parameters_of_a_batch_of_unknown_size():
    rates = tf.Variable([1.0, 2.0])

    @modes.dynamic
    def slopes(y0):
        f = lambda t, y: -rates * y * tf.cast(y > 0.1, y.dtype)
        return tfgrads.value_and_gradient(lambda: odeint(f, y0, [0, 1.5])[-1], rates)[1]

    np.testing.assert_allclose(slopes(tf.ones([3, 2])), [-4.5 * np.exp(-1.5), 0], 1e-4, 1e-5)


@pytest.mark.every_release
def test_the_hessian_of_a_nested_state_under_xla_with_the_rules_off():
    def solve(k):
        f = lambda t, y: {"a": -k * y["a"], "b": y["a"]}
        return odeint(f, {"a": np.float64(1), "b": np.float64(0)}, [0, 1])["b"][-1]

    with tfgrads.enabled(False):
        found = modes.xla(lambda k: tfgrads.hessian(solve, k))(tf.ones([], tf.float64))
    np.testing.assert_allclose(found, 2 - 5 / np.e, 1e-7)
