"""Both sides of each size at which a solver changes its way."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.solvers.support import double
from tests.support import modes
from tests.support.row import uniform
from tfgrads import find_root, fixed_point, implicit, odeint
from tfgrads._solvers.ode import backward
from tfgrads._solvers.roots import jacobian


class Ring:
    """x = b + tanh(x of the neighbour) / 2, with the b that makes `root` its solution."""

    def __init__(self, size):
        self.root, self.weights = uniform(size), uniform(size, seed=1)
        self.b = self.root - np.tanh(np.roll(self.root, 1)) / 2
        matrix = np.eye(size) - np.roll(np.diag(0.5 / np.cosh(self.root) ** 2), 1, 0)
        self.gradient = np.linalg.solve(matrix.T, self.weights)

    def check(self, solve):
        """`solve(b, root)` may look at the root."""
        b = double(self.b)
        with tf.GradientTape() as tape:
            tape.watch(b)
            x = solve(b, double(self.root))
        np.testing.assert_allclose(x, self.root, 1e-7)
        np.testing.assert_allclose(tape.gradient(x, b, double(self.weights)), self.gradient, 1e-7)


def step(x, b):
    return b + tf.tanh(tf.roll(x, 1, 0)) / 2


def residual(x, b):
    return x - step(x, b)


SOLVERS = {
    "implicit": lambda b, root: implicit(residual, root, args=(b,)),
    "find_root": lambda b, root: find_root(residual, 0 * root, args=(b,)),
    "fixed_point": lambda b, root: fixed_point(step, 0 * root, args=(b,)),
}


@pytest.mark.parametrize(
    ("solver", "size", "is_dense"),
    [
        ("implicit", 512, True),
        ("implicit", 513, False),
        ("find_root", 512, True),
        ("find_root", 513, False),
        ("fixed_point", 64, True),
        ("fixed_point", 65, False),
        ("implicit", 65, True),  # The first size whose matrix is factorized, and not eliminated.
    ],
)
def test_the_last_dense_jacobian_and_the_first_matrix_free_one(solver, size, is_dense):
    with mock.patch.object(jacobian, "Dense", wraps=jacobian.Dense) as dense:
        Ring(size).check(SOLVERS[solver])
    assert dense.called == is_dense


def test_one_trace_of_unknown_size_serves_both_sides():
    solve = modes.dynamic(SOLVERS["implicit"])
    for size in (512, 513):
        Ring(size).check(solve)


@pytest.mark.parametrize(
    ("size", "count", "sweeps"), [(2, 64, 0), (2, 65, 1), (3000, 5, 0), (3000, 6, 1)]
)
def test_forward_mode_takes_64_parameters_of_a_small_equation_and_5_of_any(size, count, sweeps):
    def solve(k):
        return (
            odeint(lambda _, y: -tf.gather(k, 0) * tf.reduce_sum(k) * y, np.ones(size), [0, 1])[-1]
            / size
        )

    with mock.patch.object(backward, "sweep", wraps=backward.sweep) as swept:
        found = modes.mix(solve, "reverse graph")(tf.fill([count], double(0.1)))
    expected = -np.exp(-0.01 * count) * (0.1 + 0.1 * count * np.eye(count)[0])
    np.testing.assert_allclose(found, expected, 1e-7)
    assert swept.call_count == sweeps


def check_decay(runner, size, **options):
    """y′ = −k y², whose gradient depends on every state on the way. So y = y0 / (1 + k y0 t)."""

    def solve(y0, k):
        y = odeint(lambda _, y: -k * y * y, y0, [0, 3], **options)[-1]
        return y, *tf.gradients(y, [y0, k])

    y0, k = uniform(size), 0.7
    y = y0 / (1 + 3 * k * y0)
    expected = y, (y / y0) ** 2, -3 * np.sum(y * y)
    for found, exact in zip(runner(solve)(double(y0), double(k)), expected, strict=True):
        np.testing.assert_allclose(found, exact, 1e-6)


@pytest.mark.parametrize(("max_steps", "size"), [(16_381, 4096), (16_382, 4097)])
def test_the_most_room_that_a_graph_reserves_and_the_least_that_it_grows(max_steps, size):
    """That is 2¹⁶ entries of the path, and 2¹⁹ numbers in checkpoints. It takes 300 steps."""
    check_decay(modes.graph, size, max_steps=max_steps, max_step=0.01)


@pytest.mark.parametrize("runner", [modes.graph, modes.xla], ids=["graph", "xla"])
def test_a_sweep_recalls_its_states_from_blocks_of_any_length(runner):
    """400 steps at most give 11 slots: for all the states, for blocks, or for parts of blocks."""

    @runner
    def slope(end):
        y0 = double(uniform(70))
        y = odeint(lambda _, y: -y * y / 1e4, y0, [0 * end, end], max_steps=400, max_step=1)[-1]
        return tf.gradients(y, y0)[0]

    for end in [8.0, 9.0, 10.0, 11.0, 12.0, 120.0, 122.0, 390.0]:
        np.testing.assert_allclose(slope(double(end)), (1 + end / 1e4 * uniform(70)) ** -2, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 65])
def test_xla_sets_a_step_apart_up_to_512_bytes(size):
    solve = modes.xla(lambda y0: odeint(lambda _, y: -y * y, y0, [0, 3])[-1])
    np.testing.assert_allclose(solve(double(uniform(size))), 1 / (3 + 1 / uniform(size)), 1e-7)
