import mpmath as mp
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes, oracle
from tfgrads import logsumexp

X, W = np.log([3.0, 1.0, 0.5]), np.array([0.0, 1.0, 0.25])


@pytest.mark.parametrize(
    ("steps", "wrt"),
    [
        ("reverse", [1]),
        ("forward graph", [1]),
        ("reverse reverse", [0, 0]),
        ("forward reverse", [1, 0]),
        ("reverse reverse unranked", [0, 1]),
        ("reverse reverse xla", [1, 1]),
        ("reverse reverse reverse", [1, 0, 1]),
    ],
)
def test_derivatives_at_a_weight_of_zero(steps, wrt, either_switch):
    def f(x, w):
        first = np.eye(3)[0]
        return logsumexp(X + x * first, W + w * first)

    exact = lambda x, w: mp.log(w * 3 * mp.exp(x) + 1.125)
    expected = oracle.derivative(exact, wrt, 0, 0)
    point = tf.unstack(tf.zeros([2], tf.float64))
    assert_allclose(modes.mix(f, steps, wrt)(*point), float(expected), 1e-12, 1e-15)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_values_match_scipy(axis, keepdims):
    random = np.random.default_rng(0)
    x, w = 300 * random.normal(size=(2, 1, 3)), random.integers(0, 3, (4, 3)) / 2
    for weights in (w, None):
        full = np.broadcast_arrays(x, 1.0 if weights is None else weights)
        with np.errstate(divide="ignore"):
            expected = scipy.special.logsumexp(full[0] + np.log(full[1]), axis, keepdims=keepdims)
        assert_allclose(logsumexp(x, weights, axis, keepdims), expected, 1e-14, strict=True)


@pytest.mark.parametrize("absorbs", [True, False])
@pytest.mark.parametrize(
    ("x", "w", "value", "in_x", "in_w"),
    [
        ([500, 0], [0, 2], np.log(2), [0, 1], [np.inf, 0.5]),
        ([np.nan, 0], [0, 1], 0, [0, 1], [np.nan, 1]),
        ([-np.inf, 0], [1, 1], 0, [0, 1], [0, 1]),
        ([200, 0], [1e-30, 1], 200 + np.log(1e-30), [1, 0], [1e30, 0]),
        ([0, 0], [3, -1], np.log(2), [1.5, -0.5], [0.5, 0.5]),
        ([], [], -np.inf, [], []),
    ],
)
def test_extremes(x, w, value, in_x, in_w, absorbs):
    with tfgrads.enabled(absorb_zeros=absorbs):
        found, gradients = tfgrads.value_and_gradient(logsumexp, np.float32(x), np.float32(w))
    assert_allclose(found, value, 1e-6)
    assert_allclose(gradients, [in_x, in_w], 2e-5)


def test_a_row_without_weight_spoils_no_other(either_switch):
    f = lambda x, w: logsumexp(x, w, axis=1)[1]
    _, gradients = tfgrads.value_and_gradient(f, np.zeros((2, 2)), np.array([[0.0, 0], [0, 2]]))
    assert_allclose(gradients, [[[0, 0], [0, 1]], [[0, 0], [0.5, 0.5]]])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision(dtype):
    x, w = tf.zeros([70_000], dtype), tf.ones([], dtype)
    assert logsumexp(x, w).dtype == dtype
    assert float(logsumexp(x, w)) == pytest.approx(np.log(70_000), 1e-2)


def test_runs_under_check_numerics():
    tf.debugging.enable_check_numerics()
    try:
        gradient = tfgrads.value_and_gradient(lambda w: logsumexp(X, w), W)[1]
    finally:
        tf.debugging.disable_check_numerics()
    assert_allclose(gradient, np.exp(X) / 1.125)


def test_bad_input():
    with pytest.raises(ValueError, match="must broadcast"):
        logsumexp([1.0, 2.0], [1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="weights is float64, but x is float32"):
        logsumexp(tf.ones([2]), tf.ones([2], tf.float64))
