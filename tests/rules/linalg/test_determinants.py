import itertools

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.linalg.lines import Line, noise, with_singular_values
from tests.support import modes
from tests.support.row import RELEASE


def log_size(a):
    return tf.linalg.slogdet(a)[1]


def exact_det(a):
    """By the Leibniz formula, which has no pivots to fail at."""
    orders = itertools.permutations(range(a.rows))
    sign = lambda order: (-1) ** sum(i > j for i, j in itertools.combinations(order, 2))
    return sum(sign(p) * mp.fprod(a[i, j] for i, j in enumerate(p)) for p in orders)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 1, 1], "float64"),
        ([2, 1, 1, 1e-9], "float64"),
        ([2, 1, 0, 0], "complex128"),
        ([1, 0, 0, 0], "float64"),
        ([2, 1, 1, 1, 0], "float64"),
        ([0, 0, 0], "float64"),
        ([2, 1, 0], "float32"),
    ],
    ids=str,
)
def test_det_at_any_rank_to_third_order(values, dtype):
    a = with_singular_values(values, len(values), len(values), dtype)
    Line(tf.linalg.det, a).check(exact_det, [1e-3 if dtype == "float32" else 1e-11] * 3)


@pytest.mark.parametrize("steps", ["jacobian jacobian", "graph reverse reverse", "forward forward"])
def test_det_at_a_singular_matrix_in_other_modes(steps):
    a, e = np.outer([1.0, 2, 3], [1, -1, 2]), noise(3, 3)
    curve = np.polyfit(range(4), [np.linalg.det(a + t * e) for t in range(4)], 3)
    found = modes.mix(lambda t: tf.linalg.det(a + t * e), steps)(tf.zeros([], tf.float64))
    np.testing.assert_allclose(found, 2 * curve[1], 1e-10)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_and_columns_of_any_scale(dtype):
    core, rows, columns = noise(3, 3), np.array([[1e-15], [1], [1e15]]), np.array([1e9, 1e-9, 1])
    a, tolerance = tf.constant(rows * core * columns, dtype), 100 * np.finfo(dtype).eps
    inverse = np.linalg.inv(core).T / rows / columns
    np.testing.assert_allclose(modes.reverse(log_size)(a), inverse, tolerance)
    np.testing.assert_allclose(
        modes.reverse(tf.linalg.det)(a), inverse * np.linalg.det(core), tolerance
    )


@pytest.mark.parametrize("n", [4, 40])
@pytest.mark.parametrize("smallest", [1, 1e-4, 1e-6])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_single_precision_on_either_side_of_the_quick_way(n, smallest, dtype):
    a = with_singular_values([1] * (n - 1) + [smallest], n, n, dtype)
    a = np.stack([a, a[::-1], a[[1, 0, *range(2, n)]]])
    wide = a.astype(np.result_type(a, float))
    inverse = np.linalg.inv(wide).conj().transpose(0, 2, 1)
    cofactors = inverse * np.linalg.det(wide).conj()[:, None, None]
    for f, expected in ((log_size, inverse), (tf.linalg.det, cofactors)):
        found = modes.reverse(f)(tf.constant(a))
        np.testing.assert_allclose(found, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("bits", [16, 20, 22, 30, 37, 45])
def test_double_precision_on_either_side_of_each_condition_number(bits):
    """The way changes at about 2¹⁸, 2²⁴ for cofactors and 2³⁹ for the inverse."""
    a = with_singular_values([2, 1, 1, 2.0**-bits], 4, 4, "float64")
    with mp.workdps(60):
        exact = mp.matrix(a.tolist())
        inverse, determinant = np.array((exact**-1).T.tolist(), float), float(mp.det(exact))
    for f, expected, error in (
        (log_size, inverse, 2.0 ** (bits - 49)),
        (tf.linalg.det, inverse * determinant, 2.0 ** (bits - 49) if bits < 30 else 1e-14),
    ):
        found = modes.reverse(f)(tf.constant(a))
        np.testing.assert_allclose(found, expected, 0, error * abs(expected).max())


def test_a_single_precision_batch_of_every_kind():
    members = [[[1, 2], [3, 4]], [[1, 2], [2, 4]], [[0, 0], [0, 0]], [[1e30, 0], [0, -1e30]]]
    for a in map(tf.constant, np.array([[members[0], x] for x in members], "float32")):
        expected = a.numpy()[:, ::-1, ::-1] * [[1, -1], [-1, 1]]
        np.testing.assert_allclose(modes.reverse(tf.linalg.det)(a), expected, 1e-5)


def test_cofactors_survive_a_determinant_that_underflows():
    for scale, n in ((1e-15, 3), (-1e-9, 5)):
        found = modes.reverse(tf.linalg.det)(tf.eye(n) * scale)
        np.testing.assert_allclose(found, np.eye(n) * scale ** (n - 1), 1e-6)


def test_slogdet_keeps_an_exact_elimination_however_ill_conditioned():
    found = modes.reverse(log_size)(tf.constant([[1, 1], [1, 1 + 2.0**-50]], tf.float64))
    np.testing.assert_allclose(found, 2.0**50 * np.array([[1, -1], [-1, 1]]), 1e-12)


def test_slogdet_of_a_singular_matrix_keeps_the_pseudoinverse():
    a = np.array([[[1.0, 2, 0], [2, 4, 0], [0, 8, 4]], np.outer([1, 2, 4], [1, 0, 8]), np.eye(3)])
    expected = np.linalg.pinv(a).transpose(0, 2, 1)
    np.testing.assert_allclose(modes.reverse(log_size)(tf.constant(a)), expected, atol=1e-14)


def test_slogdet_and_its_sign_at_a_multiple_of_the_identity():
    a = np.eye(3) * (1 + 2j)
    Line(log_size, a).check(lambda a: mp.log(abs(mp.det(a))), [1e-12] * 3)
    Line(lambda a: tf.linalg.slogdet(a)[0], a).check(lambda a: mp.sign(mp.det(a)), [1e-12] * 3)


def test_large_singular_matrices_never_reach_the_kernel_that_raises():
    rng = np.random.default_rng(0)
    for _ in range(4):
        a = (rng.integers(-2, 3, (20, 19)) @ rng.integers(-2, 3, (19, 20))).astype(float)
        u, s, v = np.linalg.svd(a)
        expected = np.linalg.det(u @ v) * s[:-1].prod() * np.outer(u[:, -1], v[-1])
        found = modes.reverse(tf.linalg.det)(tf.constant(a))
        np.testing.assert_allclose(found, expected, atol=1e-10 * abs(expected).max())


@pytest.mark.skipif(RELEASE < (2, 22), reason="2.16 does not compile the forward ops")
def test_real_determinants_under_xla():
    both = modes.xla(modes.reverse(lambda a: tf.linalg.det(a[0]) + log_size(a[1])))
    a = np.array([[[1.0, 2], [2, 4]], [[2e8, 1], [1, 1e-8]]])
    np.testing.assert_allclose(both(a), [[[4, -2], [-2, 1]], [[1e-8, -1], [-1, 2e8]]], 1e-12)
