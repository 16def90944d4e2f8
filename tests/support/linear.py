"""References for ops that are linear, or nearly so, made from their forward values alone."""

import numpy as np
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.problem import on_tape, weights, wide


def pulled_back(f, args, g):
    return on_tape(lambda *x: ([f(*x)], [g], None), args)[0]


def differences(f, x, g, step):
    """The gradient of Re⟨g, f(x)⟩ from central differences, which are exact for a linear f."""
    x, units = np.asarray(x), (1, 1j) if np.iscomplexobj(x) else (1,)
    loss = lambda x: np.vdot(wide(g), wide(f(tf.constant(x)))).real
    gradient = np.zeros(x.shape, np.result_type(x, float))
    for index in np.ndindex(x.shape):
        for unit in units:
            move = np.zeros_like(x)
            move[index] = unit * step
            gradient[index] += unit * (loss(x + move) - loss(x - move)) / (2 * step)
    return gradient


def assert_gradient(f, x, step, rtol, runner=modes.eager):
    x = tf.convert_to_tensor(x)
    g = weights(f(x), seed=1)
    [actual] = runner(lambda x: pulled_back(f, [x], g))(x)
    assert actual.dtype == x.dtype
    assert_close(actual, differences(f, x, g, step), rtol)


def assert_adjoint(f, x, rtol):
    """For an affine f: its gradient is its adjoint, and the gradient of that is f again."""
    x = tf.convert_to_tensor(x)
    assert_gradient(f, x, 1, rtol)
    g = tf.constant(weights(f(x), seed=1))
    [again] = pulled_back(lambda g: pulled_back(f, [x], g)[0], [g], x)
    assert_close(again, wide(f(x)) - wide(f(tf.zeros_like(x))), rtol)
