"""Roots in any units, multiple roots at any size, and the limit of plain iteration."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

from tests.support import modes
from tests.support.row import uniform
from tfgrads import find_root, fixed_point, implicit


def value_and_slope(solve, a):
    with tf.GradientTape() as tape:
        tape.watch(a)
        x = solve(a)
    return x, tape.gradient(x, a)


def coupled(x, a):
    """Its fixed point is (1, 2, 0) at a = 1, with the slopes (16, 2, 0) / 15."""
    first = a + (x[1] - 2) * x[1] / 4
    return tf.stack([first, 2 + tf.tanh(x[0] - 1) / 8, (x[0] * 3) / 3 - x[0] + x[2] / 2])


SOLVERS = {
    "newton": lambda f, x0: find_root(lambda x: f(x) - x, x0),
    "matrix-free": lambda f, x0: find_root(lambda x: f(x) - x, x0, matrix_free=True),
    "fixed point": fixed_point,
    "matrix-free fixed point": lambda f, x0: fixed_point(f, x0, matrix_free=True),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_units_of_an_entry_do_not_matter(solver, dtype):
    @modes.graph
    def solve(unit, x0):
        root = lambda a: SOLVERS[solver](lambda x: unit * coupled(x / unit, a), x0 * unit) / unit
        return value_and_slope(root, tf.ones([], dtype))

    tolerance = 2e-5 if dtype == np.float32 else 1e-8
    for unit in [[1, 1, 1], [1e-9, 1e-9, 1e-9], [1e-9, 1, 1], [1e6, 1e-9, 1], [1e9, 1e9, 1e-3]]:
        for x0 in [[0.7, 1.5, 0.1], [0, 0, 0]][: 1 + ("point" in solver)]:
            x, slope = solve(tf.constant(unit, dtype), tf.constant(x0, dtype))
            np.testing.assert_allclose(x, [1, 2, 0], 0, tolerance, err_msg=str(unit))
            np.testing.assert_allclose(slope, 18 / 15, 10 * tolerance, err_msg=str(unit))


@pytest.mark.parametrize("bracket", [None, (0, 1)])
def test_a_small_root_from_a_start_that_is_not(bracket):
    root = lambda a: find_root(lambda x: x * x - a, 1.0, bracket=bracket)
    np.testing.assert_allclose(value_and_slope(root, tf.constant(4e-18)), [2e-9, 2.5e8], 1e-5)


def test_a_given_atol_is_absolute():
    assert 1e-4 < find_root(lambda x: x * x - 4e-18, 1.0, atol=1e-3) < 1e-2


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(("size", "doubles"), [(512, 512), (513, 513), (513, 1)])
def test_a_multiple_root_is_refused_at_any_size(size, doubles, dtype):
    root = lambda a: find_root(lambda x: x * x - a, tf.ones_like(a))
    with pytest.raises(tf.errors.InvalidArgumentError, match="singular"):
        modes.mix(root, "reverse graph")(tf.cast(np.arange(size) >= doubles, dtype))


@pytest.mark.parametrize("size", [64, 65])
def test_so_is_a_multiple_fixed_point(size):
    root = lambda a, x0, centre: fixed_point(lambda x: x - (x - centre) ** 2 + a, x0 + a)
    slope = modes.mix(root, "reverse graph")
    # From the last start, the residual rounds to 0.
    for x0, centre in [(0.5, 0.0), (1.3, 1.0), (1.0001, 1.0)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"singular|no convergence"):
            slope(tf.zeros([size]), tf.constant(x0), tf.constant(centre))


def test_a_multiple_root_in_a_direction_that_mixes_all_the_unknowns():
    direction = uniform(600) / np.linalg.norm(uniform(600))

    def root(a):
        def residual(x):
            along = tf.reduce_sum((x - 1) * direction)
            return x - 1 + (along * along - along - a) * direction

        return find_root(residual, 1 + direction)

    with pytest.raises(tf.errors.InvalidArgumentError, match="singular"):
        modes.reverse(root)(tf.zeros([], tf.float64))


def iterated(f, x, count=200_000):
    for _ in range(count):
        x, last = f(np, x), x
        if np.array_equal(x, last):
            break
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "starts"),
    [
        (lambda xp, m: xp.tanh(2 * m + 0.01), [0.1, -0.009, -0.011, 3]),
        (lambda xp, m: xp.tanh(1.01 * m + 1e-5), [0.0, -0.01]),
        (lambda xp, x: x + xp.sin(x) / 10, [0.01, 1.5, 1.6, 6.2, 6.4]),
        (lambda xp, m: xp.tanh(m * [2, 0.5, 1.2] + m[::-1] / 50), [[1e-4, 1, 0], [-1e-3, 2, 1e-3]]),
        (lambda xp, m: xp.tanh(m * np.linspace(0.2, 1.5, 40).tolist() + 0.001), [[0.0] * 40]),
    ],
    ids=["magnet", "slow escape", "many basins", "saddle", "many modes"],
)
def test_a_fixed_point_is_the_limit_of_plain_iteration(f, starts, dtype):
    solve = modes.graph(lambda x0: fixed_point(lambda x: f(tf, x), x0))
    for x0 in starts:
        expected, rtol = iterated(f, np.array(x0)), 3e-4 if dtype == np.float32 else 1e-7
        np.testing.assert_allclose(solve(tf.constant(x0, dtype)), expected, rtol, 1e-9)


@pytest.mark.parametrize(
    ("f", "root"), [(lambda x: 3 - 2 * x, 1), (lambda x: 3.7 * x * (1 - x), 1 - 1 / 3.7)]
)
def test_where_plain_iteration_has_no_limit_a_fixed_point_is_still_found(f, root):
    np.testing.assert_allclose(fixed_point(f, np.float64(0.6)), root, 1e-8)


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("unit", [1, 1e-9])
def test_implicit_refuses_a_small_entry_that_is_far_off_or_mends_its_derivative(unit, matrix_free):
    def solution(a, given):
        residual = lambda x: [x[0] - 1e4 * unit, (x[1] / unit) ** 2 - a]
        return implicit(residual, np.array([1e4, given]) * unit, matrix_free=matrix_free)[1] / unit

    a = tf.constant(4, tf.float64)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not small"):
        solution(a, 2.3)
    found = value_and_slope(lambda a: solution(a, 2.02), a)
    np.testing.assert_allclose(found, [2.02, 0.25], 1e-4)


def test_implicit_takes_an_optimum_with_an_entry_at_0():
    loss = lambda w, a: (w[0] - a) ** 2 + tf.cosh(w[1]) * a
    best = scipy.optimize.minimize(lambda w: loss(w, np.float64(2)).numpy(), [0.5, 1]).x
    optimum = lambda a: implicit(modes.reverse(loss), best, args=(a,))
    np.testing.assert_allclose(modes.reverse(optimum)(tf.constant(2, tf.float64)), 1, 1e-6)
