"""Linear algebra that TensorFlow and Keras write in many ops."""

import keras
import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close

pytestmark = pytest.mark.every_release

EVERY_MODE = [*modes.FIRST_ORDER, *modes.SECOND_ORDER, "reverse " * 3]
FEW_MODES = ["reverse", "forward", "reverse graph", "reverse reverse", "reverse " * 3]
RANDOM = np.random.default_rng(0)
E, W = RANDOM.normal(size=(2, 4, 4)) / 4


def check(f, exact, steps, rtol=1e-7):
    """f(t) against a polynomial through the values of `exact`, at t = 0."""
    nodes = 0.02 * np.cos(np.pi * (np.arange(9) + 0.5) / 9)
    fit = np.polynomial.Polynomial.fit(nodes, [exact(t) for t in nodes], 8)
    actual = modes.mix(f, steps)(tf.constant(0, tf.float64))
    assert_close(
        actual, fit.deriv(modes.order_of(steps))(0), 1e-4 if "xla" in steps else rtol, 1e-7
    )


def weighted(y):
    return tf.reduce_sum(y * W[: y.shape[0], : y.shape[1]])


@pytest.mark.parametrize("steps", EVERY_MODE)
def test_pinv_at_the_identity(steps):
    on = lambda pinv: lambda t: weighted(tf.reshape(pinv(np.eye(4) + t * E), [4, 4]))
    check(on(tf.linalg.pinv), on(np.linalg.pinv), steps)


# A matrix that moves with t, and the cutoff.
INVERTED = {
    "tall": (lambda t: np.eye(4, 2) + t * E[:, :2], None),
    "wide": (lambda t: np.eye(2, 4) + t * E[:2], None),
    "deficient": (lambda t: (np.eye(4, 2) + t * E[:, :2]) @ (np.eye(2, 3) + t * W[:2, :3]), None),
    "truncated": (lambda t: np.diag([2, 2, 0.5, 0.5]) + t * E, 0.5),
}


@pytest.mark.skipif(not hasattr(keras.ops, "lstsq"), reason="older Keras has no lstsq")
@pytest.mark.parametrize("steps", FEW_MODES)
@pytest.mark.parametrize("name", INVERTED)
def test_pinv_and_lstsq_at_ties(name, steps):
    matrix, rcond = INVERTED[name]
    inverse = lambda t: np.linalg.pinv(matrix(t), rcond or 1e-10)
    check(
        lambda t: weighted(tf.linalg.pinv(matrix(t), rcond)), lambda t: weighted(inverse(t)), steps
    )
    b = lambda t: (W + t * E)[: len(matrix(0.0)), :2]
    solution = lambda t: weighted(keras.ops.lstsq(matrix(t), b(t), rcond or 1e-10))
    check(solution, lambda t: weighted(inverse(t) @ b(t)), steps)


def test_a_batch_with_a_cutoff_for_each_member():
    matrix = lambda t: np.diag([2, 2, 0.5, 0.5]) + t * np.stack([E, W])
    on = lambda pinv: lambda t: tf.reduce_sum(pinv(matrix(t), np.array([0.5, 0.1])) * W)
    check(on(tf.linalg.pinv), on(np.linalg.pinv), "reverse reverse")


@pytest.mark.skipif(not hasattr(keras.ops, "lstsq"), reason="older Keras has no lstsq")
def test_complex_lstsq_for_a_vector():
    def on(solve):
        def f(t):
            t = tf.cast(t, tf.complex128)
            return tf.math.imag(
                tf.reduce_sum(solve(np.eye(4, 3) * 1j + t * (E + 1j * W)[:, :3], W[0] + t * 1j))
            )

        return f

    check(
        on(keras.ops.lstsq),
        on(lambda a, b: np.linalg.lstsq(a, b, rcond=None)[0]),
        "reverse reverse",
    )


@pytest.mark.parametrize("steps", EVERY_MODE)
def test_expm(steps):
    exact = lambda t: weighted(np.array(mp.expm(mp.matrix(W + t * E)).tolist(), float))
    check(lambda t: weighted(tf.reshape(tf.linalg.expm(W + t * E), [4, 4])), exact, steps)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_expm_of_a_stiff_generator(dtype):
    """The chance of being in the second of a fast and a slow state, in the slow rate."""
    generator = lambda k: (
        k * [[0, 0, 0], [0, -1, 1], [0, 0, 0]] + [[-1e7, 1e7, 0], [0, 0, 0], [0, 0, 0]]
    )
    actual = modes.reverse(lambda k: tf.linalg.expm(generator(k))[0, 1])(tf.constant(0.5, dtype))
    expected = mp.diff(lambda k: 1e7 / (1e7 - k) * mp.exp(-k), 0.5)
    assert_close(actual, float(expected), 1e-6)


def tridiagonal(t, phase=1):
    t = tf.cast(t, tf.complex128) if phase != 1 else t
    return np.array([1.0, 3, -2, 5]) + t * E[0], (
        np.array([0.5, -1, 2]) + t * W[0, :3]
    ) * phase + t * E[1, :3]


def dense_pairs(t, phase=1):
    alpha, beta = map(np.asarray, tridiagonal(t, phase))
    return np.linalg.eigh(np.diag(alpha) + np.diag(beta, 1) + np.diag(beta.conj(), -1))


@pytest.mark.parametrize(
    "steps", ["reverse", "forward", "graph reverse", "reverse xla", "reverse reverse reverse graph"]
)
def test_tridiagonal_eigenvalues(steps):
    f = lambda t: weighted(tf.linalg.eigh_tridiagonal(*tridiagonal(t))[None])
    check(f, lambda t: weighted(dense_pairs(t)[0][None]), steps)


@pytest.mark.parametrize(
    ("select", "ends", "phase"), [("a", None, 1), ("i", (1, 2), 1j), ("v", (0.0, 4.0), 1)]
)
def test_tridiagonal_eigenvectors(select, ends, phase):
    chosen = slice(None) if select == "a" else slice(1, 3)

    def total(w, v):
        projected = (v * tf.cast(w, v.dtype)) @ tf.linalg.adjoint(v)
        return weighted(tf.math.real(projected) + tf.math.imag(projected))

    f = lambda t: total(*tf.linalg.eigh_tridiagonal(*tridiagonal(t, phase), False, select, ends))
    exact = lambda t: total(*(tf.constant(x[..., chosen]) for x in dense_pairs(t, phase)))
    check(f, exact, "reverse")
    check(f, exact, "reverse reverse")


@pytest.mark.parametrize("steps", [*FEW_MODES, "reverse dynamic"])
@pytest.mark.parametrize("columns", [3, 4])
def test_qr_whose_last_pivot_is_zero(columns, steps):
    a = np.array([[1.0, 2, 3, 1], [2, 1, 3, 0], [2, 0, 2, 5]])[:, :columns]
    f = lambda t: sum(map(weighted, tf.linalg.qr(tf.reshape(a + t * E[:3, :columns], a.shape))))
    check(f, f, steps)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "reverse xla", "jacobian"])
@pytest.mark.parametrize("rate", [1, 127, 129, 1e5])
def test_single_precision_expm_on_both_sides_of_stiff(rate, steps):
    generator = np.array([[-rate, rate, 0], [1, -1.5, 0.5], [0, 0.25, -0.25]], "f")
    expected = scipy.linalg.expm_frechet(generator.T.astype(float), W[:3, :3])[1]
    f = lambda a: tf.linalg.expm(a) * W[:3, :3].astype("f")
    assert_close(modes.mix(f, steps)(tf.constant(generator)), expected, 5e-6)
