"""Running log-sum-exps and sums. Running products are in test_products.py."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.support import modes

INF, NAN = np.inf, np.nan
running = tf.math.cumulative_logsumexp
# Each column is one scan.
COLUMNS = np.array(
    [
        [0.5, -1, 2, 0],
        [-INF, -INF, 1, 2],
        [1, -INF, 2, -INF],
        [-INF] * 4,
        [1e6, 1e6 + 1, 1e6 - 1, 1e6],
        [-1e9] * 4,
        [-1e30, -1e30, 0, 1],
        [-300, -150, 150, 149],
        [np.finfo("float32").min, np.finfo("float32").min, 0, 0],
    ],
    "float32",
).T
WEIGHTS = np.array([[1.0], [0], [-3], [4]])


def softmaxes(column, exclusive=False, reverse=False):
    """Row j has the slopes of output j: a softmax over its inputs, or 0 if they are all −∞."""
    j, i = np.indices([len(column)] * 2) * (-1 if reverse else 1)
    logits = np.where(i <= j - exclusive, np.float64(column), -INF)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(special.softmax(logits, 1))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([False, True], repeat=2)))
def test_minus_infinity_and_large_offsets(exclusive, reverse, dtype, tolerance):
    gradient = modes.reverse(lambda x: running(x, 0, exclusive, reverse) * WEIGHTS)
    x = tf.constant(COLUMNS.astype(dtype))
    expected = np.stack([WEIGHTS[:, 0] @ softmaxes(c, exclusive, reverse) for c in COLUMNS.T], 1)
    np.testing.assert_allclose(gradient(x), expected, tolerance, tolerance)
    alone = [gradient(column) for column in tf.split(x, x.shape[1], 1)]
    np.testing.assert_allclose(np.hstack(alone), expected, tolerance, tolerance)


def test_under_xla_and_in_forward_mode():
    x, slopes = tf.constant(COLUMNS), np.stack([softmaxes(c) for c in COLUMNS.T], -1)
    np.testing.assert_allclose(modes.mix(running, "reverse xla")(x), slopes.sum(0), 2e-6, 1e-30)
    np.testing.assert_allclose(modes.forward(running)(x), slopes.sum(1), 2e-6)


@pytest.mark.parametrize("steps", ["reverse reverse", "jacobian reverse"])
def test_second_order_with_minus_infinity_and_a_zero_weight(steps):
    first, second = steps.split()
    direction = np.array([[1.0], [2], [-1], [0.5]])
    gradient = modes.mix(lambda x: running(x) * WEIGHTS, first)
    actual = modes.mix(lambda x: gradient(x) * direction, second)(tf.constant(np.float64(COLUMNS)))
    for column, found in zip(COLUMNS.T, np.transpose(actual), strict=True):
        p = softmaxes(column)
        expected = WEIGHTS[:, 0] @ (p * (direction.T - p @ direction))
        np.testing.assert_allclose(found, expected, 1e-13, 1e-14)


@pytest.mark.parametrize("later", [NAN, INF])
def test_unused_later_entries_spoil_nothing(later):
    actual = modes.reverse(lambda x: running(x)[1])(tf.constant([1, 1, later, 2]))
    np.testing.assert_allclose(actual, [0.5, 0.5, 0, 0])


def test_a_nan_that_is_used_stays():
    assert np.isnan(modes.reverse(running)(tf.constant([1, NAN, 2]))).all()


@pytest.mark.parametrize("slope", [0, 0.01])
def test_a_long_float32_scan(slope):
    x = np.float32(np.random.default_rng(0).normal(size=50_000) + slope * np.arange(50_000))
    out = np.logaddexp.accumulate(np.float64(x))
    expected = np.exp(x + np.logaddexp.accumulate(-out[::-1])[::-1])
    np.testing.assert_allclose(modes.reverse(running)(tf.constant(x)), expected, 1e-5)


def test_a_long_float16_running_sum():
    actual = modes.reverse(tf.cumsum)(tf.zeros([5000], tf.float16))
    np.testing.assert_array_equal(actual, np.float16(np.arange(5000, 0, -1)))
