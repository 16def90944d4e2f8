import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from tests.linalg.lines import Line, gradient, hermitian, noise, of_singular_values
from tests.support import modes

JORDAN = np.array([[2.0, 1], [0, 2]])


def of_two_by_two(f):
    """Sylvester's formula, which at 90 digits serves beside a repeated eigenvalue too."""

    def exact(a):
        middle = (a[0, 0] + a[1, 1]) / 2
        half = mp.sqrt(((a[0, 0] - a[1, 1]) / 2) ** 2 + a[0, 1] * a[1, 0]) or middle * 1e-40
        high, low = f(middle + half), f(middle - half)
        return (high + low) / 2 * mp.eye(2) + (high - low) / (2 * half) * (a - middle * mp.eye(2))

    return exact


@pytest.mark.parametrize(
    ("a", "scale"),
    [(JORDAN + 0j, 1e-15), (np.array([[-1, 3j], [1, -2 - 1j]]), 1e15)],
    ids=["defective", "left-half-plane"],
)
@pytest.mark.parametrize(("f", "exact"), [(tf.linalg.sqrtm, mp.sqrt), (tf.linalg.logm, mp.log)])
def test_roots_and_logarithms(f, exact, a, scale):
    Line(f, a * scale, scale).check(of_two_by_two(exact), [1e-10] * 3)


@pytest.mark.parametrize(
    ("a", "tolerance"),
    [
        (hermitian(np.logspace(-8, 0, 40)), 1e-9),
        (np.diag([1e-15, 1, 1e15]), 1e-7),
        (np.diag([-1, 4 + 0j]), 1e-6),
    ],
    ids=["ill-conditioned", "graded", "negative"],
)
def test_a_root_solves_its_sylvester_equation(a, tolerance):
    r = tf.linalg.sqrtm(a).numpy().conj().T
    expected = scipy.linalg.solve_sylvester(r, r, noise(*a.shape, dtype=a.dtype, seed=5))
    found = gradient(tf.linalg.sqrtm, a)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * np.median(abs(expected)))


def test_least_squares_at_constant_low_rank():
    right, b = noise(2, 3), noise(4, 2, seed=1)
    inverse = of_singular_values(lambda s: 1 / s if s > 1e-9 else 0)
    exact = lambda left: inverse(left * mp.matrix(right.tolist())).H * mp.matrix(b.tolist())
    right[:, 2] = right[:, 0]  # So that the kernel finds the rank beyond doubt.
    solved = lambda left: tf.linalg.lstsq(left @ right, b, fast=False)
    Line(solved, noise(4, 2)).check(exact, [1e-10] * 3)


def test_the_whole_of_a_full_qr_to_second_order():
    line = Line(lambda a: tf.linalg.qr(a, full_matrices=True)[0], noise(5, 2))
    slope, h = modes.reverse(line), 1e-5
    for f in (line, slope):
        difference = (f(line.t + h) - f(line.t - h)) / (2 * h)
        np.testing.assert_allclose(modes.reverse(f)(line.t), difference, 1e-7)


def test_qr_beside_dependent_columns_that_are_unused():
    a = np.array([[1.0, 0, 0], [3, 0, 0], [2, 0, 0]])
    first = lambda a: tf.linalg.qr(a)[0][:, 0]
    expected = np.pad(gradient(first, a[:, :1]), [(0, 0), (0, 2)])
    np.testing.assert_allclose(gradient(first, a), expected, atol=1e-15)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_a_banded_solve_is_the_dense_one(count, lower):
    bands, b = noise(2, count, 3) + 3, noise(2, 3, 2)
    diagonals = (1 - count, 0) if lower else (0, count - 1)
    dense = lambda x: tf.linalg.diag(x if count > 1 else x[:, 0], k=diagonals, align="LEFT_RIGHT")
    expected = gradient(lambda x: tf.linalg.triangular_solve(dense(x), b, lower), bands)
    found = gradient(lambda x: tf.linalg.banded_triangular_solve(x, b, lower), bands)
    np.testing.assert_allclose(found, expected, 1e-12)


EVERY_RULE = {
    "det": tf.linalg.det,
    "slogdet": lambda a: tf.linalg.slogdet(a)[1],
    "inv": tf.linalg.inv,
    "cholesky": tf.linalg.cholesky,
    "qr": lambda a: tf.linalg.qr(a, full_matrices=True)[0],
    "lu": lambda a: tf.linalg.lu(a)[0],
    "eigh": lambda a: tf.linalg.eigh(a)[1],
    "eig": lambda a: tf.linalg.eig(a)[1],
    "svd": lambda a: tf.linalg.svd(a)[1],
    "sqrtm": tf.linalg.sqrtm,
    "logm": lambda a: tf.linalg.logm(tf.complex(a, a)),
    "solve": lambda a: tf.linalg.solve(a, a),
    "lstsq": lambda a: tf.linalg.lstsq(a, a, fast=False),
}


@pytest.mark.parametrize("f", EVERY_RULE.values(), ids=EVERY_RULE)
def test_empty_matrices_and_batches(f):
    for shape in ((0, 2, 2), (2, 0, 0)):
        assert gradient(f, np.ones(shape)).shape == shape
