"""A conditional continuous normalizing flow whose density has a closed form."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads

RNG = np.random.default_rng(0)
POINTS, CONDITIONS = RNG.standard_normal((5, 2)), RNG.uniform(0.2, 1, (5, 3))
WEIGHTS = RNG.uniform(0.1, 0.5, (3, 2))


def log_density(weights, adjoint):
    """Carry each point back to the base distribution, along x′ = rate(condition) tanh(x)."""
    rates = tf.matmul(CONDITIONS, weights)
    velocity = lambda x: rates * tf.tanh(x)

    def dynamics(t, state):
        diagonal = tfgrads.diag_jacobian(velocity, state[0], batch_dims=1)
        return velocity(state[0]), tf.reduce_sum(diagonal, 1)

    base, log_det = tfgrads.odeint(dynamics, (POINTS, np.zeros(5)), [1, 0], adjoint=adjoint)
    return log_det[-1] - tf.reduce_sum(base[-1] ** 2, 1) / 2


def exact_log_density(weights):
    """The flow multiplies sinh(x) by exp(rate)."""
    rates = CONDITIONS @ weights
    base = np.arcsinh(np.sinh(POINTS) * np.exp(-rates))
    return (np.log(np.cosh(POINTS) / np.cosh(base)) - rates - base**2 / 2).sum(1)


@pytest.mark.parametrize(("adjoint", "in_graph"), [("direct", True), ("backsolve", False)])
def test_log_density_and_its_gradient(adjoint, in_graph):
    def run(weights):
        return tfgrads.value_and_gradient(lambda w: log_density(w, adjoint), weights)

    value, gradient = (tf.function(run, autograph=False) if in_graph else run)(tf.constant(WEIGHTS))
    steps = 1e-20j * np.eye(6).reshape(6, 3, 2)
    expected = [exact_log_density(WEIGHTS + step).sum().imag * 1e20 for step in steps]
    np.testing.assert_allclose(value, exact_log_density(WEIGHTS), atol=1e-7)
    np.testing.assert_allclose(gradient, np.reshape(expected, (3, 2)), atol=1e-6)
