"""The implicit-function rule, against closed forms."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import tensorflow as tf

import tfgrads
from tests.solvers.support import double
from tests.support import modes
from tfgrads import find_root, fixed_point, implicit

A = 1.7
# Of y = a^(2/3), by order.
DERIVATIVES = [A ** (2 / 3), 2 / 3 * A ** (-1 / 3), -2 / 9 * A ** (-4 / 3), 8 / 27 * A ** (-7 / 3)]


def given(a, **options):
    residual = lambda s, a: (s["x"] * s["y"] - a, s["y"] - s["x"] ** 2)
    solution = {"x": np.cbrt(A), "y": np.cbrt(A) ** 2}
    return implicit(residual, solution, args=(a,), **options)["y"]


SOLVERS = {
    "given": given,
    "matrix-free": lambda a: given(a, matrix_free=True),
    "newton": lambda a: find_root(lambda x: [x[0] * x[1] - a, x[1] - x[0] ** 2], np.ones(2))[1],
    "bracket": lambda a: find_root(lambda y, a: y**3 - a * a, 1.0, args=(a,), bracket=(0, 9)),
    "fixed point": lambda a: fixed_point(lambda y: a / tf.sqrt(y), double(1)),
}


@pytest.mark.parametrize(
    ("solver", "steps"),
    [
        ("given", "reverse reverse reverse"),
        pytest.param("given", "reverse forward", marks=pytest.mark.every_release),
        ("given", "graph reverse"),
        ("matrix-free", "forward reverse"),
        pytest.param("newton", "reverse reverse xla", marks=pytest.mark.slow),
        pytest.param("bracket", "forward forward", marks=pytest.mark.slow),
        ("bracket", "symbolic symbolic session"),
        ("bracket", "forward xla"),
        ("fixed point", "reverse unranked"),
    ],
)
def test_derivatives(solver, steps):
    found = modes.mix(SOLVERS[solver], steps)(double(A))
    np.testing.assert_allclose(found, DERIVATIVES[modes.order_of(steps)], rtol=1e-9)


def test_an_optimum_from_scipy_has_the_derivative_of_ridge_regression():
    design, targets = np.random.default_rng(0).normal(size=(9, 3)), np.arange(9.0)
    penalty = tf.Variable(0.5, dtype=tf.float64)

    def loss(w):
        errors = tf.linalg.matvec(design, w) - targets
        return tf.reduce_sum(errors**2) + penalty * tf.reduce_sum(w**2)

    best = scipy.optimize.minimize(lambda w: loss(w).numpy(), np.zeros(3), method="L-BFGS-B").x
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            w = implicit(modes.reverse(loss), best)
        slope = inner.gradient(w, penalty)
    np.testing.assert_array_equal(w, best)
    inverse = np.linalg.inv(design.T @ design + 0.5 * np.eye(3))
    np.testing.assert_allclose(slope, -(inverse @ best).sum(), 1e-9)
    curvature = outer.gradient(slope, penalty)
    np.testing.assert_allclose(curvature, 2 * (inverse @ inverse @ best).sum(), 1e-9)


def test_100_000_unknowns_with_an_unsymmetric_jacobian():
    size = 100_000
    b, weights = np.random.default_rng(0).normal(size=(2, size))
    matrix = scipy.sparse.diags([-1.0, 3.0, -0.5], [-1, 0, 1], (size, size), "csc")

    def loss(b):
        def residual(x):
            padded = tf.pad(x, [[1, 1]])
            return 3 * x - padded[:-2] - 0.5 * padded[2:] - b

        return implicit(residual, solution) * weights

    solution = scipy.sparse.linalg.spsolve(matrix, b)
    expected = scipy.sparse.linalg.spsolve(matrix.T, weights)
    np.testing.assert_allclose(modes.reverse(loss)(double(b)), expected, atol=1e-10)


def test_vectorized_map_keeps_the_rule_or_with_the_rules_off_refuses():
    roots = lambda a: tf.vectorized_map(lambda a: implicit(lambda x: x * x - a, tf.sqrt(a)), a)
    np.testing.assert_allclose(roots(double([4, 9])), [2, 3])
    np.testing.assert_allclose(modes.reverse(roots)(double([4, 9])), [1 / 4, 1 / 6])
    with tfgrads.enabled(False), pytest.raises(LookupError, match="drops a solver's rule"):
        modes.reverse(roots)(double([4, 9]))


def test_a_complex_root():
    root = lambda c: tf.math.imag(find_root(lambda z: z * z - c, tf.constant(1 + 1j)))
    expected = 1j * np.conj(0.5 / np.sqrt(1 + 2j))
    np.testing.assert_allclose(modes.reverse(root)(tf.constant(1 + 2j)), expected)


def test_a_saved_model_keeps_the_gradient_in_a_variable(tmp_path):
    module = tf.Module()
    module.a = tf.Variable(A, dtype=tf.float64)
    module.solve = tf.function(lambda: SOLVERS["bracket"](module.a), input_signature=[])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with tfgrads.enabled(False), tf.GradientTape() as tape:
        y = loaded.solve()
    np.testing.assert_allclose(tape.gradient(y, loaded.a), DERIVATIVES[1])


def test_a_variable_assigned_before_the_gradient_is_refused():
    a = tf.Variable(4.0)
    with tf.GradientTape() as tape:
        x = implicit(lambda x: x * x - a, 2.0)
    a.assign(9.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="was assigned"):
        tape.gradient(x, a)
