"""Finding roots and fixed points, and failing to."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.support import modes
from tfgrads import find_root, fixed_point, implicit

ONE = np.float64(1)


def powell(x):
    return [1e4 * x[0] * x[1] - 1, tf.exp(-x[0]) + tf.exp(-x[1]) - 1.0001]


@pytest.mark.parametrize(
    ("f", "x0", "root"),
    [
        (tf.atan, 10.0, 0),
        (lambda x: tf.math.log(x) + 9, 5.0, np.exp(-9)),
        (lambda x: x * x - 2, 0.0, 2**0.5),
        (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [1, 1]),
        (powell, [0, 1], [1.098159329699e-5, 9.106146739867]),
    ],
    ids=["overshoot", "outside the domain", "flat start", "Rosenbrock", "badly scaled"],
)
def test_newton_from_a_hard_start(f, x0, root):
    np.testing.assert_allclose(find_root(f, np.array(x0, float)), root, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(("size", "matrix_free"), [(80, None), (80, True)])
def test_a_boundary_value_problem(size, matrix_free):
    def f(u):
        padded = tf.pad(u, [[1, 1]])
        return (padded[2:] - 2 * u + padded[:-2]) * (size + 1) ** 2 - u**3

    exact = tf.sin(np.linspace(0, 3, size))
    solve = lambda x0: find_root(lambda u: f(u) - f(exact), x0, matrix_free=matrix_free)
    np.testing.assert_allclose(modes.graph(solve)(0 * exact), exact, atol=1e-10)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-8)])
def test_a_bracket_always_converges(dtype, rtol):
    def f(x):
        steep, far, flat, cusp, at_end, wide = tf.unstack(x)
        cusp = tf.sign(cusp - 0.3) * tf.abs(cusp - 0.3) ** (1 / 3)
        rest = [(flat - 1) ** 3, cusp, at_end - 1, tf.atan(wide - 3)]
        return tf.stack([tf.tanh(1e4 * (steep - 0.7)), tf.math.log(far) - 50, *rest])

    bracket = [-5, 0, -4, 2, 1, -np.inf], [5, np.inf, 9, -1, 2, np.inf]
    found = find_root(f, np.zeros(6, dtype), bracket=bracket)
    np.testing.assert_allclose(found, [0.7, np.exp(50), 1, 0.3, 1, 3], rtol)


def test_a_bracket_broadcasts_and_a_root_at_its_end_has_a_gradient():
    lambert = lambda a: find_root(lambda w: w * tf.exp(w) - a, 1.0, bracket=(0.0, [[5.0], [9.0]]))
    a = np.float32([0, 0.5, 30])
    w = scipy.special.lambertw(a).real
    np.testing.assert_allclose(lambert(a), [w, w], 1e-6)
    np.testing.assert_allclose(modes.reverse(lambert)(tf.constant(a)), 2 / (a + np.exp(w)), 1e-5)


def test_acceleration_solves_a_slow_contraction_in_few_steps():
    rates = np.array([0.9999, 0.99, -0.9])
    found = fixed_point(lambda x: rates * x + 1, np.zeros(3), max_steps=30)
    np.testing.assert_allclose(found, 1 / (1 - rates), 1e-8)


def test_an_equilibrium_layer_has_the_gradient_of_its_unrolled_loop():
    random = np.random.default_rng(0)
    inputs = tf.constant(random.normal(size=(8, 16)), tf.float32)
    weights = tf.constant(random.normal(size=(16, 16)) / 7, tf.float32)
    layer = lambda z, weights: tf.tanh(z @ weights + inputs)

    def unrolled(weights):
        z = inputs
        for _ in range(40):
            z = layer(z, weights)
        return z

    solved = lambda weights: fixed_point(layer, 0 * inputs, args=(weights,))
    found = modes.mix(solved, "reverse dynamic")(weights)
    np.testing.assert_allclose(found, modes.reverse(unrolled)(weights), atol=1e-4)


def test_nested_states_of_mixed_dtypes():
    f = lambda s: {"a": tf.cos(s["a"]), "b": (s["b"][0] / 2 + 1, s["b"][1])}
    found = fixed_point(f, {"a": tf.ones([], tf.float16), "b": (tf.ones([2, 1]), tf.zeros([0]))})
    assert found["a"].dtype == tf.float16
    np.testing.assert_allclose(found["a"], 0.739085, 2e-3)
    np.testing.assert_allclose(found["b"][0], [[2], [2]], 2e-3)


def untraceable(x):
    return tf.constant(x.numpy())


def centred(x):
    return x - tf.reduce_mean(x)


FAILURES = {
    "no root": (
        lambda a: find_root(lambda x: x * x + a, 3 * ONE, max_steps=9),
        "no convergence|singular",
    ),
    "infinite slope": (
        lambda a: find_root(lambda x: tf.sqrt(x) + a, ONE / 1e24, max_steps=9),
        "no conv",
    ),
    "at infinity": (lambda a: find_root(lambda x: a * tf.exp(x), -690 * ONE), "singular|no conv"),
    "few steps": (lambda a: find_root(lambda x: x**3 - a, 9 * ONE, max_steps=2), "max_steps"),
    "NaN": (lambda a: find_root(lambda x: tf.sqrt(x) - a, -ONE), "NaN"),
    "double root": (lambda a: find_root(lambda x: (x - 2) ** 2 + (a - 1), ONE), "singular"),
    "same sign": (lambda a: find_root(lambda x: x + a, ONE, bracket=(0, 2)), "no sign change"),
    "pole": (lambda a: find_root(lambda x: a / (x - 0.3), ONE, bracket=(0, 2)), "pole"),
    "jump": (lambda a: find_root(lambda x: tf.floor(x) - a / 2, ONE, bracket=(0, 2)), "jump"),
    "flat": (lambda a: find_root(lambda x: x**3 + (a - 1), ONE, bracket=(-1, 2)), "singular"),
    "coupled": (
        lambda a: find_root(lambda x: x[::-1] - a, np.ones(2), bracket=(0, 2)),
        "same entry of x",
    ),
    "drift": (lambda a: fixed_point(lambda x: x + a, ONE / 10, max_steps=50), "no convergence"),
    "not a root": (lambda a: implicit(lambda x: 1e-12 * (x * x - 2 * a), 1.41 * ONE), "not small"),
    "rank 2 of 3": (lambda a: implicit(lambda x: centred(x) * a, np.ones(3)), "singular"),
    "matrix-free": (lambda a: implicit(lambda x: centred(x) * a, np.ones(999)), "singular"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_names_its_cause(name):
    solve, cause = FAILURES[name]
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        modes.reverse(solve)(tf.constant(ONE))


def test_a_graph_raises_and_xla_gives_nan_in_the_entries_that_failed():
    def solve(a):
        with tf.GradientTape() as tape:
            tape.watch(a)
            x = find_root(lambda x: x - a, 0.0, bracket=(0, 1))
        return x, tape.gradient(x, a)

    a = tf.constant([0.25, 2])
    np.testing.assert_allclose(modes.xla(solve)(a), [[0.25, np.nan], [1, np.nan]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="no sign change"):
        modes.graph(solve)(a)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": 1}, TypeError, "f must be callable"),
        ({"f": lambda x: x[0]}, ValueError, "as many real numbers as x0, 2, but has 1"),
        ({"f": lambda x: None}, TypeError, "must return float"),
        ({"x0": tf.constant(1)}, TypeError, "x0 must have a float"),
        ({"args": 1.0}, TypeError, "args must be a tuple"),
        ({"bracket": 1.0}, TypeError, "bracket must be a pair"),
        ({"bracket": (0, [1, 2, 3])}, ValueError, "must broadcast"),
        ({"bracket": (0, 1), "x0": 1j}, TypeError, "needs a real x0"),
        ({"matrix_free": "yes"}, TypeError, "matrix_free must be"),
        ({"max_steps": 0.5}, ValueError, "max_steps must be"),
        ({"f": untraceable}, TypeError, "can trace"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        find_root(**{"f": lambda x: x, "x0": [1.0, 2.0], **change})
