"""Every mode gives the draws and derivatives of eager reverse mode, which others check."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads import random

SEED = [5, 6]
THETA = np.array([0.4, 1.5, 30.0])
SAMPLERS = {
    "gamma": lambda p: random.gamma(tf.shape(p), SEED, alpha=p, beta=p + 1),
    "beta": lambda p: random.beta(tf.shape(p), SEED, a=p, b=2 * p),
    "dirichlet": lambda p: random.dirichlet(tf.shape(p), SEED, alpha=p) * np.arange(3.0),
    "student_t": lambda p: random.student_t(tf.shape(p), SEED, df=p),
    "truncated_normal": lambda p: random.truncated_normal(
        tf.shape(p), SEED, mean=-p, stddev=p / 2, low=p - 1, high=p + np.array([1, np.inf, 2])
    ),
    "von_mises": lambda p: random.von_mises(tf.shape(p), SEED, concentration=p, loc=p / 3),
}
# The other samplers are formulas in gamma samples.
BASIC = ["gamma", "truncated_normal", "von_mises"]
MIXES = [
    "forward",
    "jacobian",
    "forward unranked",
    "reverse forward",
    "forward forward",
    "graph reverse reverse",
    "symbolic symbolic session",
]


@functools.cache
def expected(name, order):
    with tfgrads.enabled():
        return modes.mix(SAMPLERS[name], "reverse " * order)(tf.constant(THETA))


def assert_as_eager(name, steps, f=None):
    actual = modes.mix(f or SAMPLERS[name], steps)(tf.constant(THETA))
    np.testing.assert_allclose(actual, expected(name, modes.order_of(steps)), 1e-9)


@pytest.mark.parametrize("steps", MIXES)
@pytest.mark.parametrize("name", BASIC)
def test_mixes_of_modes_with_the_rules_off(name, steps):
    with tfgrads.enabled(False):
        assert_as_eager(name, steps)


@pytest.mark.parametrize("name", SAMPLERS)
def test_jit_compile(name):
    assert_as_eager(name, "reverse reverse xla" if name in BASIC else "reverse xla")


@pytest.mark.parametrize(
    "steps", ["reverse", pytest.param("reverse reverse", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", BASIC)
def test_saved_model(name, steps, tmp_path):
    loaded = modes.saved_and_loaded(SAMPLERS[name], [tf.constant(THETA)], tmp_path)
    assert_as_eager(name, steps, loaded)


def test_gradient_through_a_vectorized_map():
    seeds = tf.constant([[1, 2], [3, 4]])
    one = lambda p, seed: random.truncated_normal([3], seed, p, 1, 0, np.inf)
    mapped = lambda p: tf.vectorized_map(lambda seed: one(p, seed), seeds)
    looped = lambda p: tf.stack([one(p, seed) for seed in seeds])
    actual, reference = (modes.reverse(f)(tf.constant(THETA)) for f in (mapped, looped))
    np.testing.assert_allclose(actual, reference, 1e-12)


def test_third_order_keeps_the_quantile_fixed():
    def quantile(kappa):
        return tfgrads.von_mises_cdf(random.von_mises([3], SEED, kappa), kappa)

    third = modes.mix(quantile, "reverse reverse reverse")(tf.constant(THETA))
    np.testing.assert_allclose(third, 0, atol=1e-12)
