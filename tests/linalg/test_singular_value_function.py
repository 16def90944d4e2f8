import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.linalg.lines import (
    Line,
    gradient,
    noise,
    of_singular_values,
    score,
    with_singular_values,
)
from tests.support import modes
from tfgrads.linalg import pinv, singular_value_function

DOUBLE = (1e-10, 1e-9, 2e-7)


def polar(a):
    return singular_value_function(tf.ones_like, a)


def shrunk(a, by=0.5):
    return singular_value_function(lambda s: tf.nn.relu(s - by), a)


@pytest.mark.parametrize(
    ("m", "n", "gap", "dtype", "tolerances"),
    [
        (3, 3, 0, "float64", DOUBLE),
        (5, 3, 1e-9, "complex128", DOUBLE),
        (3, 4, 1e-3, "float64", DOUBLE[:2]),
        (4, 3, 1e-5, "float32", (1e-4, 1e-3)),
    ],
)
def test_ties_in_every_shape(m, n, gap, dtype, tolerances):
    a = with_singular_values([2, 1 + gap, 1], m, n, dtype)
    Line(polar, a).check(of_singular_values(lambda s: 1), tolerances[:2])
    root = lambda a: singular_value_function(tf.sqrt, a)
    Line(root, a).check(of_singular_values(mp.sqrt), tolerances)


def test_a_matrix_of_low_rank():
    a = with_singular_values([2, 2], 5, 3)
    Line(shrunk, a).check(of_singular_values(lambda s: max(s - 0.5, 0)), DOUBLE)
    squashed = lambda a: singular_value_function(tf.tanh, a)
    Line(squashed, a).check(of_singular_values(mp.tanh), DOUBLE)


def test_the_gradient_in_a_threshold_and_its_change_with_the_matrix():
    a, e = with_singular_values([2, 2, 1], 4, 3), noise(4, 3, seed=3)
    loss = lambda t, by: score(shrunk(a + t * e, by))
    point, line = tf.constant([0, 0.5], tf.float64), Line(polar, a)
    np.testing.assert_allclose(modes.reverse(loss, 1)(*point), -line(line.t))
    for wrt in ((0, 1), (1, 0)):
        mixed = modes.mix(loss, "reverse reverse", wrt)(*point)
        np.testing.assert_allclose(mixed, -modes.reverse(line)(line.t), 1e-10)


def test_complex_matrices_under_xla_and_with_unknown_shapes():
    a = np.stack([with_singular_values(s, 3, 4, "complex128") for s in ([2, 2, 1], [1, 1, 0])])
    weights = noise(2, 3, 4, dtype="complex128", seed=5)
    pulled = modes.reverse(lambda a: tf.math.real(shrunk(a) * weights.conj()))
    for run in (modes.xla, modes.dynamic):
        np.testing.assert_allclose(run(pulled)(tf.constant(a)), gradient(shrunk, a), atol=1e-12)


def exact_pinv(cutoff):
    return lambda a: of_singular_values(lambda s: 1 / s if s > cutoff else 0)(a).H


@pytest.mark.parametrize(
    ("a", "scale"),
    [
        (np.eye(3), 1),
        (with_singular_values([1e15, 1e15], 2, 4, "complex128"), 1e15),
        (with_singular_values([3e-15, 1e-15], 3, 2), 1e-15),
    ],
    ids=["identity", "wide", "tall"],
)
def test_pinv_at_full_rank(a, scale):
    np.testing.assert_allclose(pinv(a), np.linalg.pinv(a), atol=1e-14 / scale)
    Line(pinv, a, scale).check(exact_pinv(0), [1e-11] * 3)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_pinv_at_extreme_scales_in_single_precision(scale):
    a = with_singular_values([2 * scale, scale], 2, 3, "float32")
    Line(pinv, a, scale).check(exact_pinv(0), [1e-4] * 2)


def test_pinv_at_constant_low_rank():
    right = noise(2, 3)
    line = Line(lambda left: pinv(left @ right), noise(4, 2))
    line.check(lambda left: exact_pinv(1e-9)(left * mp.matrix(right.tolist())), [1e-10] * 3)


def test_pinv_that_cuts_off_values_which_are_not_small():
    a = with_singular_values([2, 2, 0.5], 4, 3)
    np.testing.assert_allclose(pinv([a, a], [0.5, 0]), [np.linalg.pinv(a, c) for c in (0.5, 0)])
    Line(lambda a: pinv(a, 0.5), a).check(exact_pinv(1), DOUBLE[:2])
