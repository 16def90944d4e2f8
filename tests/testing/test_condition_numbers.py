import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tfgrads.testing import condition_numbers


def test_closed_forms(either_switch):
    assert_allclose(condition_numbers(tf.subtract, 1.000001, 1.0), [1000001, 1000000], 1e-9)
    assert_allclose(condition_numbers(tf.math.log, 1.1), [1 / math.log(1.1)], 1e-14)
    assert_allclose(condition_numbers(tf.exp, 200), [200], 1e-14)
    assert_allclose(condition_numbers(lambda z: z**3, np.complex64(1 + 2j)), [3], 1e-14)


@pytest.mark.parametrize("make", [np.array, tf.constant, tf.Variable, keras.Variable])
def test_float32_structures_are_computed_in_float64(make):
    x = {"used": make(np.array([100, 150], "float32")), "unused": 1.0}
    found, count = condition_numbers(lambda x, n: tf.exp(n * tf.reduce_sum(x["used"])), x, 2)
    assert (found["used"].dtype, found["unused"], count) == (tf.float64, 0, None)
    assert_allclose(found["used"], [200, 300], 1e-14)


def there_and_back(x):
    return tf.cast(tf.exp(tf.cast(x, tf.float32)), tf.float64)


@pytest.mark.parametrize(
    "f",
    [
        there_and_back,
        tf.function(there_and_back),
        lambda x: tf.cast(x, tf.float32),
        lambda x: x * tf.constant(2.0),
    ],
)
def test_dropping_to_float32_raises(f):
    with pytest.raises(TypeError, match="must compute in float64"):
        condition_numbers(f, 1.0)


def test_needs_a_scalar():
    with pytest.raises(ValueError, match="must return a scalar"):
        condition_numbers(tf.exp, [1.0, 2.0])
