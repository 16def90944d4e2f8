"""Both sides of each size at which a solver changes its way."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.row import uniform
from tfgrads import find_root, fixed_point, implicit, odeint
from tfgrads._solvers.roots import jacobian


def double(x):
    return tf.constant(x, tf.float64)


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


@pytest.mark.parametrize("count", [64, 65])
def test_an_eager_solve_is_taped_up_to_64_steps_and_traced_after(count):
    were_eager = set()

    def f(_, y):
        were_eager.add(tf.executing_eagerly())
        return -rate * y

    # The first step is a hundredth of the span, and all later ones are as long as they may be.
    y0, rate = double(2), double(0.7)
    with tf.GradientTape() as tape:
        tape.watch([y0, rate])
        y = odeint(f, y0, [0, 1], max_step=0.99 / (count - 1.5))[-1]
    found = [y, *tape.gradient(y, [y0, rate])]
    np.testing.assert_allclose(found, np.exp(-0.7) * np.array([2, 1, -2]), 1e-9)
    assert all(were_eager) == (count == 64)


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


@pytest.mark.parametrize(("max_steps", "size"), [(2**16 - 1, 1024), (2**16, 1025)])
def test_the_most_room_that_a_graph_reserves_and_the_least_that_it_grows(max_steps, size):
    """That is 2¹⁶ times of steps, and 2¹⁹ numbers in checkpoints. 300 steps fill two blocks."""
    check_decay(modes.graph, size, max_steps=max_steps, max_step=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 65])
def test_xla_sets_a_step_apart_up_to_512_bytes(size):
    check_decay(modes.xla, size)
