import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.linalg.lines import Line, exact_slopes, gradient, hermitian, noise, of_eigenvalues, score
from tests.support import modes, oracle
from tfgrads.linalg import matrix_function

DOUBLE, SINGLE = (1e-10, 1e-9, 2e-7), (1e-4, 1e-3, 5e-3)
TIED = hermitian([1, 1, 2.5])


def root(a):
    return matrix_function(tf.sqrt, a)


def exact_root(line, order):
    return exact_slopes(of_eigenvalues(mp.sqrt), line.a, line.e, order, line.a.dtype)[-1]


@pytest.mark.parametrize(("dtype", "tolerances"), [("float64", DOUBLE), ("complex64", SINGLE)])
def test_every_gap_to_third_order(dtype, tolerances):

    for gap in (0, 1e-15, 1e-11, 1e-8, 5e-6, 1e-5, 2e-4, 1e-3, 3e-3, 0.015, 0.05, 0.2):
        line = Line(
            lambda a: matrix_function(tf.math.rsqrt, a),
            hermitian([1, 1 + gap, 1 + 3 * gap, 2], dtype),
        )
        line.check(of_eigenvalues(lambda w: 1 / mp.sqrt(w)), tolerances)


@pytest.mark.parametrize(
    ("f", "exact", "values"),
    [
        (tf.math.log, mp.log, [1, 1, 1 + 1e-9]),
        (tf.exp, mp.exp, [0, 1e-12, 1e-7]),
        (tf.exp, mp.exp, [30, 30.001, 30.05]),
        (tf.cos, mp.cos, [0, 1e-9, 1e-4]),
        (tf.square, lambda w: w**2, [-1, 0, 0]),
        (lambda w: tf.math.log(1 + w / 100), lambda w: mp.log(1 + w / 100), [0, 0, 1]),
        (lambda w: tf.nn.relu(w - 1), lambda w: max(w - 1, 0), [0.9999, 1.0002, 1.0002]),
        (lambda w: tf.exp(tf.complex(0 * w, w)), lambda w: mp.exp(1j * w), [1, 1, 2]),
    ],
    ids=["log", "exp-small", "exp-large", "cos", "square", "cancelling", "kink", "complex-valued"],
)
def test_functions_that_are_hard_to_tell_from_rounding(f, exact, values):
    line = Line(lambda a: matrix_function(f, a), hermitian(values))
    line.check(of_eigenvalues(exact), (1e-10, 1e-8))


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize(("dtype", "tolerances"), [("float64", DOUBLE), ("float32", SINGLE[:1])])
def test_extreme_scales(scale, dtype, tolerances):
    a = hermitian(np.array([1, 1, 1.001, 1.05]) * scale, dtype)
    Line(root, a, scale).check(of_eigenvalues(mp.sqrt), tolerances)


@pytest.mark.parametrize(
    "steps",
    [
        "forward",
        "graph reverse",
        "forward forward",
        "reverse jacobian",
        "jacobian reverse",
        "graph reverse reverse",
        "reverse forward xla",
        "symbolic symbolic session",
    ],
)
def test_modes_at_a_tie(steps):
    line = Line(root, TIED)
    expected = exact_root(line, modes.order_of(steps))
    np.testing.assert_allclose(np.sum(modes.mix(line.in_two_rows, steps)(line.t)), expected, 1e-9)


@pytest.mark.every_release
def test_complex_batches_under_xla_and_with_unknown_rank():
    a = np.stack([hermitian(w, "complex128") for w in ([1, 1 + 1e-9, 2], [3, 3, 3])])
    weights = noise(2, 3, 3, dtype="complex128", seed=5)
    pulled = modes.reverse(lambda a: tf.math.real(root(a) * weights.conj()))
    for run in (modes.xla, modes.unranked):
        np.testing.assert_allclose(run(pulled)(tf.constant(a)), gradient(root, a), atol=1e-12)


@pytest.mark.parametrize("wrt", [(1,), (1, 0), (0, 1), (1, 0, 0), (0, 1, 1)], ids=str)
def test_gradients_reach_what_f_closes_over(wrt):
    """At p = 1 the function is linear, and hides how its derivative in p bends."""
    e, weights = noise(3, 3, seed=3), noise(3, 3, seed=5)
    loss = lambda t, p: score(matrix_function(lambda w: w**p, TIED + t * e))

    def exact(t, p):
        y = of_eigenvalues(lambda w: w**p)(mp.matrix(TIED.tolist()) + t * mp.matrix(e.tolist()))
        return mp.fdot(y, weights.flat)

    expected = oracle.derivative(exact, wrt, 0, 1)
    steps = "reverse " * len(wrt) if len(wrt) != 2 else "reverse forward"
    found = modes.mix(loss, steps, wrt)(*tf.constant([0, 1], tf.float64))
    np.testing.assert_allclose(found, float(expected), 1e-9)


def test_f_is_read_at_the_call_and_not_in_the_backward_pass(either_switch):
    a, power = tf.constant(np.eye(2) * 4), tf.Variable(0.5, dtype=tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(a)
        loss = 0
        for factor in (1, 10):
            loss += tf.linalg.trace(matrix_function(lambda w: factor * w**power, a))  # noqa: B023
    power.assign(3)
    in_a, in_power = tape.gradient(loss, [a, power])
    np.testing.assert_allclose(in_a, np.eye(2) * 11 / 4)
    np.testing.assert_allclose(in_power, 11 * 2 * 2 * np.log(4))


def test_an_order_that_would_be_wrong_raises():
    line = Line(root, TIED)
    with pytest.raises(NotImplementedError, match="order 4"):
        modes.mix(line, "reverse " * 4)(line.t)


def test_a_saved_model_keeps_the_gradient(tmp_path):
    loaded = modes.saved_and_loaded(root, [tf.constant(TIED)], tmp_path)
    np.testing.assert_allclose(gradient(loaded, TIED), gradient(root, TIED), 1e-12)
