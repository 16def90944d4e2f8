import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads._numerics.series import logarithm

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@DTYPES
def test_log_and_its_slope_over_all_magnitudes(dtype):
    limits = np.finfo(dtype)
    x = np.r_[
        np.geomspace(float(limits.tiny), float(limits.max) / 64, 999), np.linspace(0.5, 2, 999)
    ]
    x = x.astype(dtype)
    np.testing.assert_allclose(logarithm.log(tf.constant(x)), np.log(x), 4 * limits.eps)
    slope = modes.reverse(logarithm.log)(tf.constant(x[999:]))
    np.testing.assert_allclose(slope, 1 / x[999:], 16 * limits.eps)


def test_log_reads_the_difference_from_one():
    tiny = tf.constant(1e-30, tf.float64)
    np.testing.assert_allclose(logarithm.log(1 + tiny, tiny), 1e-30, 1e-15)


@DTYPES
def test_log1p_minus_does_not_cancel(dtype):
    t = np.r_[np.geomspace(1e-12, 200, 99), -np.geomspace(1e-12, 0.5, 99)].astype(dtype)
    with mp.workdps(50):
        exact = np.float64([mp.log1p(u) - u for u in t.tolist()])
    np.testing.assert_allclose(
        logarithm.log1p_minus(tf.constant(t)), exact, 8 * np.finfo(dtype).eps
    )
