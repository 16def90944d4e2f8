"""What all four functions promise about their arguments."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.linalg.lines import gradient, hermitian
from tests.support import modes
from tfgrads import linalg

FUNCTIONS = {
    "matrix_function": functools.partial(linalg.matrix_function, tf.sqrt),
    "singular_value_function": functools.partial(linalg.singular_value_function, tf.sqrt),
    "pinv": linalg.pinv,
    "expm": linalg.expm,
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_nan_stays_in_its_matrix(f, either_switch):
    good = hermitian([1, 1, 2])
    a = np.stack([good, good * [1, np.nan, 1], good * [1, 1, np.inf]])
    value, used, unused = f(a).numpy(), gradient(f, a), gradient(lambda a: f(a)[0], a)
    np.testing.assert_allclose(value[0], f(good), 1e-12)
    assert np.isnan(value[1:]).all() and np.isnan(used[1:]).all() and np.isfinite(used[0]).all()
    np.testing.assert_allclose(unused, [gradient(f, good), 0 * good, 0 * good], 1e-12)


@each_function
@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 0), (2, 1, 1, 1)], ids=str)
def test_empty_and_tiny_shapes(f, shape):
    assert f(np.ones(shape)).shape == gradient(f, np.ones(shape)).shape == shape


@each_function
def test_a_wrong_matrix_is_named(f):
    with pytest.raises(ValueError, match=r"a must have shape .* \(3,\)"):
        f(tf.ones(3))
    for wrong in (tf.eye(2, dtype=tf.int32), tf.eye(2, dtype=tf.float16), None, "text"):
        with pytest.raises(TypeError, match="a must be"):
            f(wrong)
    assert f([[1, 0], [0, 1]]).dtype == tf.float32


def test_a_matrix_that_is_not_square_is_named_at_run_time_too():
    with pytest.raises(ValueError, match=r"a must have shape \[..., n, n\]"):
        linalg.matrix_function(tf.exp, tf.ones([2, 3]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a must have shape"):
        modes.unranked(linalg.expm)(tf.ones([2, 3]))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (2.0, TypeError, "f must be callable"),
        (lambda w: None, TypeError, "f must return a tensor"),
        (np.sqrt, TypeError, "f must return a tensor"),
        (tf.reduce_sum, ValueError, "f must be elementwise"),
        (lambda w: tf.cast(w, tf.float64), TypeError, "f must keep"),
    ],
)
def test_a_wrong_function_is_named(f, error, message):
    with pytest.raises(error, match=message):
        linalg.matrix_function(f, tf.eye(2))


def test_a_function_that_mixes_eigenvalues_has_no_quiet_gradient():
    pulled = modes.reverse(lambda a: linalg.matrix_function(tf.nn.softmax, a)[0, 0])
    a = tf.constant(hermitian([1, 2, 3]))
    with pytest.raises(ValueError, match="f must be elementwise"):
        pulled(a)
    assert np.isnan(modes.graph(pulled)(a)).all()


@pytest.mark.every_release
@each_function
def test_a_vectorized_map_keeps_the_rule(f):
    a = np.stack([np.eye(3), hermitian([1, 1, 2])])
    mapped = lambda a: tf.vectorized_map(f, a)
    np.testing.assert_allclose(gradient(mapped, a), gradient(f, a), atol=1e-13)


@pytest.mark.parametrize("rcond", [-1.0, np.nan, [0.1, 0.2]], ids=str)
def test_a_wrong_cutoff_is_named(rcond):
    with pytest.raises(ValueError, match="rcond must"):
        linalg.pinv(tf.eye(2), rcond)
