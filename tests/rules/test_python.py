"""`tf.py_function` is right at every order, or raises."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close

pytestmark = pytest.mark.every_release


def quartic(x):
    """x⁴ + x², of which Python computes a factor."""
    return x * tf.ensure_shape(tf.py_function(lambda x: x**3, [x], x.dtype), x.shape) + x * x


@pytest.mark.parametrize(
    "steps",
    [
        *["reverse", "forward", "reverse graph", "graph reverse", "symbolic session"],
        *["reverse reverse", "reverse reverse graph", "reverse graph reverse"],
        *["symbolic symbolic graph", "reverse reverse reverse", "reverse reverse reverse graph"],
        *["graph reverse reverse", "reverse forward", "forward reverse", "forward forward"],
    ],
)
def test_every_order(steps):
    expected = [36, 50, 48][modes.order_of(steps) - 1]
    assert modes.mix(quartic, steps)(tf.constant(2.0)) == expected


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_the_transforms(runner):
    f = lambda x: tf.reduce_sum(tf.py_function(lambda x: x**3, [x], x.dtype) + x**2)
    x = tf.constant([2.0, 1])
    assert_close(runner(lambda x: tfgrads.hvp(f, x, tf.ones([2])))(x), np.array([14, 8]), 0)
    assert_close(runner(lambda x: tfgrads.hessian(f, x))(x), np.diag([14, 8]), 0)
    assert_close(runner(lambda x: tfgrads.laplacian(f, x))(x), 22, 0)


def test_the_function_runs_once_whatever_it_takes_and_returns():
    calls = []

    def python(x, count, unused):
        calls.append(count)
        return count, x ** float(count)

    f = lambda x: tf.py_function(python, [x, 3, x * [1, 2]], [tf.int32, x.dtype])[1]
    assert modes.mix(f, "reverse reverse")(tf.constant(2.0)) == 12
    assert len(calls) == 1


def test_an_earlier_call_is_not_given_the_gradient_of_a_later_one():
    traced = modes.graph(quartic)
    with pytest.raises(tf.errors.OpError, match=r"latest call.*custom_gradient"):
        modes.reverse(lambda x: (traced(x), traced(x + 1))[0])(tf.constant(2.0))
