"""Tuning a Hamiltonian Monte Carlo trajectory by the gradient of the ChEES criterion."""

import numpy as np
import scipy.optimize
import tensorflow as tf

import tfgrads

LEAPS = 20
# The target is a standard normal with steep walls far out. The last chain starts inside one.
POSITIONS, MOMENTA = np.random.default_rng(0).standard_normal((2, 200))
POSITIONS[-1] = 30.0


def criterion(length):
    """The mean squared change in x², over the chains that did not diverge."""
    x, p, step = tf.constant(POSITIONS), tf.constant(MOMENTA), tf.fill([200], length / LEAPS)
    force = lambda x: -x - tf.exp(x * x - 100) * x
    for _ in range(LEAPS):
        p += step / 2 * force(x)
        x += step * p
        p += step / 2 * force(x)
    changes = tf.square(x * x - POSITIONS**2) / 4
    return tf.reduce_mean(tf.where(tf.math.is_finite(changes), changes, tf.zeros_like(changes)))


def exact_criterion(length):
    """Between the walls a leap is a linear map."""
    h = length / LEAPS
    leap = np.array([[1 - h * h / 2, h], [h**3 / 4 - h, 1 - h * h / 2]])
    x = (np.linalg.matrix_power(leap, LEAPS) @ [POSITIONS, MOMENTA])[0]
    return ((x * x - POSITIONS**2)[:-1] ** 2).sum() / 4 / 200


def slope(length):
    return tfgrads.value_and_gradient(criterion, length)[1]


def test_a_diverged_chain_does_not_spoil_the_tuning():
    length, traced = tf.constant(0.5, tf.float64), tf.function(slope, autograph=False)
    np.testing.assert_allclose(slope(length), exact_criterion(0.5 + 1e-20j).imag * 1e20)
    for _ in range(60):
        length += 0.3 * traced(length)
    best = scipy.optimize.minimize_scalar(lambda t: -exact_criterion(t), bounds=(0.5, 2.5))
    np.testing.assert_allclose(length, best.x, atol=1e-4)


def test_with_stock_rules_it_does():
    with tfgrads.enabled(False):
        assert np.isnan(slope(tf.constant(0.5, tf.float64)))
