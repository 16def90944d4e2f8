import itertools

import mpmath
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads.estimators import vimco


def exact_signals(log_weights):
    """The paper's learning signals, in quadratic time and 600 digits."""
    with mpmath.workdps(600):
        logs = [mpmath.mpf(float(x)) for x in log_weights]
        bound = lambda logs: mpmath.log(sum(map(mpmath.exp, logs)))
        rests = [logs[:k] + logs[k + 1 :] for k in range(len(logs))]
        return [float(bound(logs) - bound([*r, sum(r) / len(r)])) for r in rests]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("steps", ["", "reverse", "forward", "reverse reverse"])
def test_derivatives_average_to_those_of_the_enumerated_bound(steps, count, either_switch):
    draws = np.array(list(itertools.product(range(3), repeat=count))).T

    def model(theta):
        log_q = tf.gather(tf.nn.log_softmax(theta * [0.0, 1, -2]), draws)
        log_p = tf.gather(-tf.square(theta - [1.0, -1, 0.5]), draws)
        return log_p - log_q, log_q, tf.exp(tf.reduce_sum(log_q, 0))

    def averaged(theta):
        log_weights, log_q, chances = model(theta)
        return tf.reduce_sum(tf.stop_gradient(chances) * vimco(log_weights, log_q))

    def exact(theta):
        log_weights, _, chances = model(theta)
        return tf.reduce_sum(chances * tf.math.log(tf.reduce_mean(tf.exp(log_weights), 0)))

    theta = tf.constant(0.4, tf.float64)
    np.testing.assert_allclose(modes.mix(averaged, steps)(theta), modes.mix(exact, steps)(theta))


@pytest.mark.parametrize("steps", ["reverse", "reverse xla", "reverse unranked"])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_signals_stay_accurate_for_extreme_weights(steps, dtype, rtol):
    rows = [
        [0, -1000, -1, 1],
        [0, -1000, -2000, -1500],
        [-1e6, -1e6 + 1, -1e6 + 3, -1e6 - 2],
        [5, 5, -40, -40],
        [0, -1e30, -1, -2],
        [0, -np.inf, -1, 1],
        [0, -np.inf, -np.inf, 1],
        [3, 3, 3, 3],
    ]
    log_weights = tf.constant(np.array(rows, dtype))
    bound = lambda log_q, log_weights: vimco(log_weights, log_q, axis=-1)
    found = modes.mix(bound, steps)(tf.zeros_like(log_weights), log_weights)
    np.testing.assert_allclose(found, list(map(exact_signals, rows)), rtol, atol=1e-300)


def test_a_million_samples_need_no_square_table():
    log_weights = np.random.default_rng(0).standard_normal(10**6)
    weights, stand_ins = np.exp(log_weights), (log_weights.sum() - log_weights) / (10**6 - 1)
    expected = -np.log1p((np.exp(stand_ins) - weights) / weights.sum())
    found = modes.reverse(vimco, 1)(tf.constant(log_weights), tf.zeros(10**6, tf.float64))
    np.testing.assert_allclose(found, expected, atol=1e-18)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_value_and_the_gradient_in_the_weights(dtype):
    log_weights = tf.constant([[0, -np.inf], [0, 2]], dtype)
    bound = lambda x: vimco(log_weights=x, log_q=tf.zeros_like(x), axis=0)
    assert bound(log_weights).dtype == dtype
    np.testing.assert_allclose(tf.cast(bound(log_weights), tf.float64), [0, 2 - np.log(2)], 4e-3)
    gradient = tf.cast(modes.reverse(bound)(log_weights), tf.float64)
    np.testing.assert_allclose(gradient, [[0.5, 0], [0.5, 1]])


@pytest.mark.parametrize(
    ("shapes", "axis", "message"),
    [
        (([1], [1]), 0, "at least two samples"),
        (([3, 0], [3, 0]), 1, "at least two samples"),
        (([], []), 0, "axis is 0, but log_weights has shape"),
        (([3], [4]), 0, "log_q has shape"),
    ],
)
def test_bad_shapes(shapes, axis, message):
    with pytest.raises(ValueError, match=message):
        vimco(*map(tf.zeros, shapes), axis=axis)


def test_one_sample_is_refused_when_the_graph_runs():
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least two samples"):
        modes.dynamic(lambda x: vimco(x, x))(tf.zeros([1]))
