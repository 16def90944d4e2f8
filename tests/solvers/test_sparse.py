"""`sparse=True`, beside the dense solvers and closed forms."""

import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

import tfgrads
from tests.sparse.support import diffusion, point
from tests.sparse.test_solve import counting
from tests.support import modes
from tests.support.compare import assert_close

SIZE = 8
K, START = tf.exp(point(size=SIZE + 1) / 4), tf.zeros(SIZE, tf.float64)


def by_implicit(k, sparse):
    solution = tfgrads.find_root(diffusion, START, args=(tf.stop_gradient(k),))
    return tfgrads.implicit(diffusion, solution, args=(k,), sparse=sparse)


SOLVERS = {
    "find_root": lambda k, sparse: tfgrads.find_root(diffusion, START, args=(k,), sparse=sparse),
    "fixed_point": lambda k, sparse: tfgrads.fixed_point(
        lambda u: u + diffusion(u, k) / 8, START, sparse=sparse
    ),
    "implicit": by_implicit,
    "odeint": lambda k, sparse: tfgrads.odeint(
        lambda t, u: 30 * diffusion(u, k) + tf.sin(t),
        START,
        [0, 0.1],
        method="stiff",
        sparse=sparse,
    ),
}


@pytest.mark.parametrize("name", ["find_root", "fixed_point", "implicit"])
@pytest.mark.parametrize(
    "steps", ["reverse", "forward", "reverse graph", "reverse reverse", "reverse jacobian"]
)
def test_roots(name, steps):
    run = lambda sparse: modes.mix(lambda k: tf.sin(SOLVERS[name](k, sparse)), steps)(K)
    assert_close(run(True), run(False), 1e-7)


def test_a_large_linear_problem_is_factorized_once(either_switch):
    size = 20_000

    def middle(k):
        def residual(u):
            padded = tf.pad(u, [[1, 1]])
            return k * (padded[2:] - 2 * u + padded[:-2]) * (size + 1) ** 2 + 1

        return tf.reduce_max(tfgrads.find_root(residual, np.zeros(size), sparse=True))

    with counting() as splu:
        found = tfgrads.value_and_gradient(middle, tf.constant(2.0, tf.float64))
    assert_close(found, (1 / 16, -1 / 32), 1e-7)
    assert splu.call_count == 1


def test_a_constant_matrix_has_a_gradient_at_its_zeros():
    a, b = tf.constant(np.diag([2.0, 3, 4]) + np.eye(3, k=1)), point(size=3)
    root = lambda a: tfgrads.find_root(lambda x: tf.linalg.matvec(a, x) - b, 0 * b, sparse=True)
    exact = lambda a: tf.linalg.solve(a, b[:, None])[:, 0]
    assert_close(modes.reverse(root)(a), modes.reverse(exact)(a), 1e-10)
    assert_close(root(tf.transpose(a)), exact(tf.transpose(a)), 1e-12)  # Another pattern.


def test_an_optimum_with_a_dense_row_in_a_nested_complex_state():
    data = point(size=3000)

    def mean_of(data):
        loss = lambda x: (
            tf.reduce_sum((x["u"] + x["m"] - data) ** 2 + x["u"] ** 2)
            + tf.math.real(x["z"] * (tf.math.conj(x["z"]) - 1j))
        )
        start = {"m": tf.constant(0.0, tf.float64), "u": tf.zeros_like(data), "z": np.complex128(2)}
        gradient = lambda x: tfgrads.value_and_gradient(loss, x)[1]
        return tfgrads.find_root(gradient, start, sparse=True)["m"]

    with tfgrads.enabled():
        assert_close(
            tfgrads.value_and_gradient(mean_of, data),
            (np.mean(data), np.full(3000, 1 / 3000)),
            1e-8,
        )


@pytest.mark.parametrize("mode", [modes.eager, modes.graph])
def test_singular_roots_raise(mode):
    floating = lambda u: tf.roll(u, 1, 0) - 2 * u + tf.roll(u, -1, 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="singular"):
        mode(lambda u: tfgrads.implicit(lambda u: 0.1 * floating(u), u, sparse=True))(START + 1)
    double = lambda k: tfgrads.find_root(lambda u: (u - k) ** 2, START + 3, sparse=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        mode(modes.reverse(double))(K[1:])


@pytest.mark.parametrize("size", [4, 100], ids=["forward mode", "a sweep"])
def test_a_stiff_heat_equation(size):
    laplacian = (np.eye(size, k=1) - 2 * np.eye(size) + np.eye(size, k=-1)) * size**2
    start, rate = point(size=size), tf.constant(0.7, tf.float64)

    def total(start, rate):
        slope = lambda _, u: rate * tf.linalg.matvec(laplacian, u)
        found = tfgrads.odeint(
            slope, start, [0, 0.2], method="stiff", sparse=True, rtol=1e-6, atol=1e-8
        )
        return tf.reduce_sum(found[-1])

    weights = scipy.linalg.expm(0.14 * laplacian).sum(0)
    expected = weights @ start.numpy(), (weights, 0.2 * weights @ laplacian @ start.numpy())
    found = tfgrads.value_and_gradient(total, start, rate)
    assert_close(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["forward", "reverse graph", "reverse reverse"])
def test_stiff_modes(steps):
    run = lambda sparse: modes.mix(lambda s: SOLVERS["odeint"](s * K, sparse), steps)(K[0])
    with tfgrads.enabled():
        assert_close(run(True), run(False), 1e-6)


@pytest.mark.slow
def test_a_stiff_equation_with_a_switch_and_a_dose():
    def final(level, sparse):
        slope = lambda _, u: -50 * u + tf.where(u > level, tf.roll(u, 1, 0), 0 * u)
        dose = [0.01], lambda _, u: u + u[::-1]
        return tfgrads.odeint(slope, K[:3], [0, 0.05], method="stiff", sparse=sparse, impulses=dose)

    run = lambda sparse: modes.reverse(lambda level: final(level, sparse))(K[0] / 2)
    assert_close(run(True), run(False), 1e-6)


@pytest.mark.parametrize("name", SOLVERS)
def test_refusals(name):
    with pytest.raises(NotImplementedError, match=rf"{name} with sparse=True calls SciPy.*XLA"):
        modes.xla(lambda k: SOLVERS[name](k, True))(K)
    with pytest.raises(TypeError, match="sparse must be True or False"):
        SOLVERS[name](K, "yes")


def test_options_that_do_not_go_with_it():
    f = lambda _, y: -y
    with pytest.raises(ValueError, match="sparse and matrix_free"):
        tfgrads.find_root(tf.sin, START, sparse=True, matrix_free=True)
    with pytest.raises(ValueError, match="shapes are known"):
        modes.dynamic(lambda x: tfgrads.find_root(tf.sin, x, sparse=True))(START)
    with pytest.raises(ValueError, match='only with method="stiff"'):
        tfgrads.odeint(f, START, [0, 1], sparse=True)
    with pytest.raises(ValueError, match="jacobian must be None"):
        tfgrads.odeint(f, START, [0, 1], method="stiff", sparse=True, jacobian=f)
