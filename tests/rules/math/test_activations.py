"""Saturating activations far from 0, where the tape's rounded output limits the slope."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.support import modes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_fused_slope_of_tanh_adds_one_rounding_to_that_of_its_output(dtype):
    x = tf.constant(np.linspace(-9, 9, 73), dtype)
    f = lambda x: tf.raw_ops.Tanh(x=x)
    y = np.asarray(f(x), np.longdouble)
    error = np.asarray(modes.mix(f, "reverse")(x)) - (1 - y) * (1 + y)
    assert np.abs(error).max() <= np.finfo(dtype).eps / 2


def test_a_watched_upstream_gradient_of_ones_stays_a_variable_of_softplus():
    def curvature(ones, x):
        def slope(x):
            return tf.raw_ops.SoftplusGrad(gradients=ones, features=x)

        return modes.reverse(slope)(x)

    x = tf.constant([-1.0, 2.0])
    in_ones = modes.graph(lambda x: modes.reverse(curvature)(tf.ones([2]), x))(x)
    np.testing.assert_allclose(in_ones, special.expit(x) * special.expit(-x), 1e-6)
