"""A Bernoulli GLM fitted by Fisher scoring, for any inverse link."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf

import tfgrads

LINKS = {
    "probit": (lambda x: tfgrads.ndtr(x), scipy.special.ndtr),
    "cloglog": (lambda x: -tf.math.expm1(-tf.exp(x)), lambda x: -np.expm1(-np.exp(x))),
    "cauchit": (lambda x: tf.atan(x) / np.pi + 0.5, lambda x: np.arctan(x) / np.pi + 0.5),
}


def fisher_scoring(features, outcomes, inverse_link):
    coefficients = tf.zeros([features.shape[1], 1], tf.float64)
    for _ in range(25):
        mean, slope = tfgrads.value_and_gradient(inverse_link, tf.matmul(features, coefficients))
        weighted = features * slope / (mean * (1 - mean))
        information = tf.matmul(weighted, features * slope, transpose_a=True)
        score = tf.matmul(weighted, outcomes - mean, transpose_a=True)
        coefficients += tf.linalg.solve(information, score)
    return coefficients[:, 0]


@pytest.mark.parametrize("link", LINKS)
def test_it_finds_the_maximum_likelihood_estimate(link, either_switch):
    inverse_link, reference = LINKS[link]
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (300, 3))
    outcomes = rng.random(300) < reference(features @ [1.0, -0.7, 0.3])

    def loss(coefficients):
        mean = reference(features @ coefficients)
        return -np.log(np.where(outcomes, mean, 1 - mean)).mean()

    best = scipy.optimize.minimize(loss, np.zeros(3), jac="3-point", options={"gtol": 1e-9})
    found = fisher_scoring(tf.constant(features), outcomes[:, None].astype(float), inverse_link)
    np.testing.assert_allclose(found, best.x, atol=1e-6)
