import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.linalg.lines import (
    Line,
    exact_slopes,
    gradient,
    hermitian,
    noise,
    of_eigenvalues,
    of_singular_values,
    with_singular_values,
)
from tests.support import modes
from tfgrads._numerics.matrices.ties import tied

THREE_ORDERS = [1e-10] * 3


def outer(x, y):
    return tf.matmul(x, y, adjoint_b=True)


def lowest_two(a):
    v = tf.linalg.eigh((a + tf.linalg.adjoint(a)) / 2)[1][..., :2]
    return outer(v, v)


def polar(a):
    return outer(*tf.linalg.svd(a)[1:])


def top_two(a):
    u = tf.linalg.svd(a)[1]
    return outer(u[:, :2], u[:, :2]) @ a


@pytest.mark.parametrize(
    ("dtype", "scale", "tolerances"),
    [
        ("float64", 1e-15, THREE_ORDERS),
        ("complex128", 1e15, THREE_ORDERS),
        ("float32", 1e15, [1e-4]),
        ("complex64", 1e-15, [1e-4]),
    ],
)
def test_spans_and_the_polar_factor_at_ties(dtype, scale, tolerances):
    below = of_eigenvalues(lambda w: int(w < 1.5 * scale))
    Line(lowest_two, hermitian(np.array([1, 1, 2, 2]) * scale, dtype), scale).check(
        below, tolerances
    )
    a = with_singular_values(np.array([2, 2, 1]) * scale, 4, 3, dtype)
    Line(polar, a, scale).check(of_singular_values(lambda s: 1), tolerances)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 4)], ids=str)
def test_truncation_beside_singular_values_of_zero(shape):
    exact = of_singular_values(lambda s: s if s > 1 else 0)
    Line(top_two, with_singular_values([2, 2], *shape)).check(exact, THREE_ORDERS)


def test_the_nuclear_norm_at_a_unitary_matrix():
    nuclear = lambda a: tf.reduce_sum(tf.linalg.svd(a, compute_uv=False))
    a = with_singular_values([1, 1, 1], 3, 3, "complex128")
    Line(nuclear, a).check(lambda a: sum(mp.svd(a, compute_uv=False)), THREE_ORDERS)


def test_a_spectral_projector_of_a_general_matrix():
    def projector(a):
        w, v = tf.linalg.eig(a)
        return v * tf.cast(tf.math.real(w) < 2, v.dtype) @ tf.linalg.inv(v)

    def exact(a):
        w, v = mp.eig(a)
        return v * mp.diag([int(mp.re(x) < 2) for x in w]) * v**-1

    basis = noise(3, 3) + 2 * np.eye(3)
    Line(projector, basis * [1, 1, 3] @ np.linalg.inv(basis)).check(exact, [1e-9] * 3)


@pytest.mark.parametrize("steps", ["forward forward", "graph reverse reverse", "reverse xla"])
def test_the_polar_factor_in_other_modes(steps):
    line = Line(polar, np.eye(2))
    expected = modes.mix(line, "reverse " * modes.order_of(steps))(line.t)
    np.testing.assert_allclose(modes.mix(line, steps)(line.t), expected, 1e-9)


@pytest.mark.parametrize(
    ("f", "a", "exact"),
    [
        (polar, np.eye(3, 2), of_singular_values(lambda s: 1)),
        (lowest_two, hermitian([1, 1, 2]), of_eigenvalues(lambda w: int(w < 1.5))),
    ],
    ids=["svd", "eigh"],
)
def test_the_gradient_of_a_vectorized_jacobian_at_a_tie(f, a, exact):
    line = Line(f, a)
    found = modes.mix(line.in_two_rows, "jacobian reverse")(line.t)
    np.testing.assert_allclose(found, exact_slopes(exact, a, line.e, 2, "float64")[1], 1e-10)


def test_small_values_in_a_block_of_their_own_are_not_ties():
    small = np.array([[2e-8, 5e-9], [5e-9, 1e-8]], "float32")
    whole = lambda small: tf.pad(small, [[0, 1], [0, 1]]) + tf.linalg.diag([0, 0, 1.0])
    lowest = lambda a: tf.linalg.eigh(a)[1][:2, 0] ** 2
    expected = gradient(lowest, small)
    np.testing.assert_allclose(gradient(lambda x: lowest(whole(x)), small), expected, 1e-4)


def test_what_counts_as_a_tie():
    values = tf.constant([[1, 1 + 2e-7, 1 + 1e-5], [0, 1e-27, 1e-20]])
    one_block = tf.ones([3, 3], values.dtype)
    np.testing.assert_array_equal(tied(values, one_block), [[[1, 1, 0], [1, 1, 0], [0, 0, 1]]] * 2)


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda a: tf.linalg.svd(a)[1], (3, 2)),
        (lambda a: tf.linalg.svd(a)[2], (2, 2)),
        (lambda a: tf.linalg.eigh(a)[1], (3, 3)),
        (lambda a: tf.linalg.eig(a)[1], (3, 3)),
        (lambda a: tf.linalg.cholesky(a + 5 * np.eye(3)), (3, 3)),
    ],
    ids=["svd-tall", "svd-square", "eigh", "eig", "cholesky"],
)
def test_stocks_phases_and_triangles_stay(f, shape):
    a = noise(*shape, dtype="complex128")
    with tfgrads.enabled(False):
        expected = gradient(f, a)
    np.testing.assert_allclose(gradient(f, a), expected, atol=1e-12)
