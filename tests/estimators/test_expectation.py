import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads.estimators import expectation

NOISE = np.random.default_rng(0).standard_normal(200_000)


def log_normal(x, mean, stddev):
    return -tf.square((x - mean) / stddev) / 2 - tf.math.log(tf.cast(stddev, x.dtype))


@pytest.mark.parametrize("by_score", [False, True], ids=["pathwise", "score"])
def test_gradient_of_the_kl_divergence_between_gaussians(by_score, either_switch):
    def divergence(mean, stddev):
        log_q = lambda x: log_normal(x, mean, stddev)
        f = lambda x: log_q(x) - log_normal(x, -0.5, 2.0)
        return expectation(f, mean + stddev * NOISE, log_q if by_score else None)

    point = tf.constant(1.0, tf.float64), tf.constant(0.8, tf.float64)
    found = [f(*point) for f in (divergence, *(modes.reverse(divergence, i) for i in (0, 1)))]
    exact = [np.log(2 / 0.8) + (0.8**2 + 1.5**2) / 8 - 0.5, 1.5 / 4, 0.8 / 4 - 1 / 0.8]
    np.testing.assert_allclose(found, exact, atol=0.02)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    "steps",
    ["reverse", "forward", "reverse reverse", "reverse forward", "reverse reverse reverse"],
)
def test_discrete_derivatives_average_to_the_exact_ones(steps, count):
    outcomes = tf.constant(list(itertools.product([0, 1], repeat=count)))

    def log_prob(z, logit):
        return tf.math.log_sigmoid((2 * tf.cast(z, tf.float64) - 1) * logit)

    def averaged(logit):
        f = lambda z: (tf.cast(z, tf.float64) - logit) ** 2 + 5
        estimates = expectation(f, outcomes, lambda z: log_prob(z, logit), axis=1)
        chances = tf.exp(tf.reduce_sum(log_prob(outcomes, tf.stop_gradient(logit)), 1))
        return tf.reduce_sum(chances * estimates)

    exact = lambda x: tf.sigmoid(x) * (1 - x) ** 2 + tf.sigmoid(-x) * x**2 + 5
    logit = tf.constant(0.3, tf.float64)
    np.testing.assert_allclose(modes.mix(averaged, steps)(logit), modes.mix(exact, steps)(logit))


@pytest.mark.parametrize(
    "steps", ["reverse", "reverse graph", "reverse xla", "forward dynamic", "reverse unranked"]
)
@pytest.mark.parametrize("axis", [0, -1])
def test_baseline_leaves_each_sample_out_and_outputs_may_be_vectors(steps, axis):
    x = NOISE[:3]
    values = np.stack([x**2 + 100, np.sin(x), x], 1)

    def estimate(mean, x):
        f = lambda x: tf.stack([x**2 + 100, tf.sin(x), x], 1 if axis == 0 else 0)
        means = expectation(f, x, lambda x: log_normal(x, mean, 1.0), axis=axis)
        return tf.reduce_sum(means * [1, 2, 3])

    baselines = (values.sum(0) - values) / 2
    expected = ((values - baselines) * (x - 0.5)[:, None]).mean(0) @ [1, 2, 3]
    found = modes.mix(estimate, steps)(tf.constant(0.5, tf.float64), tf.constant(x))
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("keepdims", [False, True])
def test_axes_that_only_log_prob_has_are_summed(keepdims):
    x = tf.constant(NOISE[:8].reshape(4, 2))

    def estimate(mean, reduce):
        f = lambda x: tf.reduce_prod(x, 1, keepdims)
        return expectation(f, x, lambda x: reduce(log_normal(x, mean, 1.0)))

    summed = lambda terms: tf.reduce_sum(terms, 1)
    second, mean = modes.mix(estimate, "reverse reverse"), tf.constant([0.5, -1], tf.float64)
    np.testing.assert_allclose(second(mean, tf.identity), second(mean, summed))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_value_is_the_plain_mean(dtype):
    x = tf.constant([1, 2, 3, 6], dtype)
    f = lambda s: {"mean": s["x"], "above": s["x"] > 2, "infinite": 1 / (s["x"] - 1)}
    found = expectation(f=f, samples={"x": x}, log_prob=lambda s: -s["x"])
    assert {k: float(v) for k, v in found.items()} == {"mean": 3, "above": 0.5, "infinite": np.inf}
    assert {v.dtype for v in found.values()} == {dtype}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": 1}, TypeError, "f must be callable"),
        ({"log_prob": np.zeros(3)}, TypeError, "log_prob must be callable"),
        ({"axis": 1}, ValueError, r"axis is 1, but f\(samples\) has shape"),
        ({"axis": None}, TypeError, "axis must be an integer"),
        ({"log_prob": tf.reduce_sum}, ValueError, r"log_prob\(samples\) has shape \(\)"),
        ({"log_prob": lambda x: x[:1]}, ValueError, "does not match"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        expectation(**{"f": tf.square, "samples": [1.0, 2.0, 3.0], **change})
