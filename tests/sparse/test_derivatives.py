"""Calling a sparse Jacobian or Hessian: its arguments, its modes and its own derivatives."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tfgrads
from tests.sparse.support import SIZE, assert_matrix, by_rows, diffusion, point
from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import sparse

K = tf.exp(point(1, SIZE + 1))
rod = lambda u: diffusion(u, K)
energy = lambda u: tf.reduce_sum(tf.sin(u[1:] * u[:-1]))
BAND = scipy.sparse.diags([1.0, 1, 1], [-1, 0, 1], (SIZE, SIZE))


@pytest.mark.every_release
@pytest.mark.parametrize("mode", [modes.eager, modes.graph, modes.xla])
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_modes(mode, is_made_inside, either_switch):
    for make, f, g in (
        (sparse.jacobian, rod, rod),
        (sparse.hessian, energy, modes.reverse(energy)),
    ):
        run = (lambda x, m=make, f=f: m(f, x)(x)) if is_made_inside else make(f, point(5))
        assert_matrix(mode(run)(point()), by_rows(g, point()))


@pytest.mark.parametrize(
    "steps",
    ["reverse", "forward", "graph reverse", "reverse xla", "reverse forward", "symbolic graph"],
)
@pytest.mark.parametrize("wrt", [0, 1])
def test_derivatives_in_the_point_and_in_a_closure(steps, wrt, either_switch):
    def found(u, k):
        return tf.reduce_sum(tf.sin(sparse.jacobian(lambda u: diffusion(u, k * k), u)(u).values))

    def by_hand(u, k):
        k *= k
        diagonal = -k[1:] - k[:-1] - 0.3 * u * u
        return tf.reduce_sum(tf.sin(diagonal)) + 2 * tf.reduce_sum(tf.sin(k[1:-1]))

    places = [wrt] * modes.order_of(steps)
    assert_close(*(modes.mix(f, steps, places)(point(), K) for f in (found, by_hand)), 1e-10)


@pytest.mark.parametrize("mode", [modes.eager, modes.graph, modes.xla])
def test_variables_are_read_and_differentiated(mode, either_switch):
    w = tf.Variable(np.zeros(SIZE - 1))
    hessian = sparse.hessian(lambda x: tf.reduce_sum(w**2 * x[1:] * x[:-1]), point())

    @mode
    def run(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(hessian(x).values)
        return total, tape.gradient(total, w)

    run(point())
    w.assign(K[2:])
    assert_close(run(point()), (2 * np.sum(K[2:] ** 2), 4 * K[2:]), 1e-12)


def test_a_constant_that_a_tape_watches_is_no_constant(either_switch):
    a = tf.constant(np.diag([1.0, 2, 3]))
    f, x = lambda x: tf.tanh(tf.linalg.matvec(a, x)), point(size=3)
    jacobian = sparse.jacobian(f, x)
    traced = modes.graph(lambda x: jacobian(x).values)
    assert jacobian.passes == 1 and traced(x).shape == [3]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(a)
        found, early = jacobian(x).values, traced(x)
        expected = (1 - f(x) ** 2)[:, None] * a
    assert_close(tape.gradient(found, a), tape.gradient(expected, a), 1e-12)
    assert np.isnan(tape.gradient(early, a)).all()


def test_constants_that_a_graph_computes():
    def passes():
        index, matrix = (tf.range(SIZE) + 1) % SIZE, 2 * tf.eye(SIZE, dtype=tf.float64)
        return sparse.jacobian(
            lambda x: tf.linalg.matvec(matrix, tf.gather(x, index)), point()
        ).passes

    assert modes.graph(passes)() == 1


def test_structures_are_joined_in_the_order_of_nest():
    like = {
        "b": tf.TensorSpec([2], tf.float32),
        "a": (np.zeros((2, 2)), tf.Variable(0.0, dtype=tf.float64)),
    }
    f = lambda x: {"z": x["b"] ** 2, "y": [x["a"][0][1] * x["a"][1], None]}
    found = sparse.jacobian(f, like)({"b": [3.0, 4], "a": ([[0.0, 0], [5, 6]], 7.0)})
    expected = np.zeros((4, 7))
    expected[[0, 1, 0, 1, 2, 3], [2, 3, 4, 4, 5, 6]] = 7, 7, 5, 6, 6, 8
    assert found.dtype == tf.float64
    assert_matrix(found, expected)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32])
def test_dtypes_and_odd_shapes(dtype):
    for shape in ([], [0], [2, 1]):
        x = tf.fill(shape, tf.constant(3, dtype))
        found = sparse.jacobian(tf.square, x)(x)
        assert found.dtype == dtype and found.shape == [tf.size(x)] * 2
        assert found.values.numpy().tolist() == [6] * int(tf.size(x))


def test_f_is_traced_once_with_autograph_if_it_needs_it():
    calls = []

    def f(x):
        calls.append(x)
        return x * x if x[0] > 0 else x[::-1]

    jacobian = sparse.jacobian(f, point())
    count = len(calls)
    found = [jacobian(x) for x in (point(), -point())]
    assert len(calls) == count
    assert_matrix(found[0], by_rows(f, point()))
    assert_matrix(found[1], by_rows(f, -point()))


def test_noise_is_drawn_once_for_all_passes():
    f = lambda x: tf.random.normal([], dtype=x.dtype) * (x[1:] + x[:-1])
    assert len(np.unique(sparse.jacobian(f, point())(point()).values)) == 1


def test_saved(tmp_path):
    jacobian = sparse.jacobian(rod, point())
    loaded = modes.saved_and_loaded(lambda x: jacobian(x).values, [point(5)], tmp_path)
    assert_close(loaded(point()), jacobian(point()).values, 1e-14)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.toarray(),
        lambda x: tf.sparse.from_dense(x.toarray()),
        lambda x: 0 * x.tocsr(),
    ],
)
def test_a_given_pattern(form):
    jacobian = sparse.jacobian(rod, point(), pattern=form(BAND))
    assert jacobian.passes == 3 and jacobian.pattern.nnz == BAND.nnz
    assert_matrix(jacobian(point(2)), by_rows(rod, point(2)))


def test_a_given_triangle_of_a_hessian():
    hessian = sparse.hessian(energy, point(), pattern=scipy.sparse.tril(BAND))
    assert_matrix(hessian(point(2)), by_rows(modes.reverse(energy), point(2)))


@pytest.mark.parametrize(
    "like", [np.zeros(SIZE), np.ones(SIZE, "f4"), tf.TensorSpec([SIZE], tf.float64)]
)
def test_a_pattern_that_lacks_one_entry_is_refused(like):
    f = lambda x: x * x + tf.pad(x[:1] * x[5:6] * 0.01, [[0, SIZE - 1]])
    with pytest.raises(ValueError, match="pattern lacks an entry"):
        sparse.jacobian(f, like, pattern=BAND)


def test_a_pattern_that_is_given_in_a_graph_is_checked_there():
    run = lambda pattern: lambda x: sparse.jacobian(rod, x, pattern=pattern)(x).values
    assert np.isfinite(modes.graph(run(BAND))(point())).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="pattern lacks an entry"):
        modes.graph(run(np.eye(SIZE)))(point())
    assert np.isnan(modes.xla(run(np.eye(SIZE)))(point())).all()


def test_changing_the_pattern_changes_nothing():
    jacobian = sparse.jacobian(rod, point())
    jacobian.pattern.indices[:] = 0
    assert_matrix(jacobian(point()), by_rows(rod, point()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.jacobian(3, point()), TypeError, "f must be callable"),
        (lambda: sparse.jacobian(lambda: K, point()), TypeError, "f must take the point"),
        (lambda: sparse.jacobian(rod, tf.range(3)), TypeError, "like must have a real float"),
        (lambda: sparse.jacobian(rod, np.ones(3, complex)), TypeError, "like must have a real"),
        (lambda: sparse.jacobian(rod, []), ValueError, "like must hold"),
        (
            lambda: sparse.jacobian(rod, [tf.TensorSpec([None])]),
            ValueError,
            r"like\[0\] must have a known",
        ),
        (lambda: sparse.jacobian(tf.argsort, point()), TypeError, r"f\(x\) must have a real float"),
        (lambda: sparse.jacobian(lambda x: None, point()), TypeError, "f must return at least"),
        (lambda: sparse.jacobian(lambda x: x.numpy(), point()), TypeError, "tf.function can trace"),
        (
            lambda: sparse.jacobian(lambda x: x + x[2:], point()),
            tf.errors.InvalidArgumentError,
            "shapes",
        ),
        (lambda: sparse.hessian(rod, point()), ValueError, "f must return a real scalar"),
        (lambda: sparse.jacobian(rod, point())(K), ValueError, r"x has shape \(25,\)"),
        (lambda: sparse.jacobian(rod, point())(tf.ones(SIZE)), TypeError, "x is float32"),
        (lambda: sparse.jacobian(rod, point())(None), TypeError, "x must have a value"),
        (lambda: sparse.jacobian(rod, point(), pattern=np.eye(3)), ValueError, "pattern has shape"),
        (lambda: sparse.jacobian(rod, point(), pattern="band"), TypeError, "pattern must be"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_masks_that_xla_would_make_otherwise():
    def f(x):
        grid = tf.range(-150, 151, dtype=x.dtype) * 0.01 + 0.3
        is_inside = grid[:, None] * grid[:, None] + grid * grid <= 1
        drawn = tf.random.stateless_uniform(x.shape, [1, 2]) < 0.5
        return tf.where(is_inside, x, 2 * x[::-1]), tf.where(drawn, x, x[::-1])

    x = tf.ones([301, 301], tf.float64)
    found = modes.xla(sparse.jacobian(f, x))(x)
    sums = tf.split(tf.sparse.reduce_sum(found, 1), 2)
    assert_close(sums, [tf.reshape(y, [-1]) for y in f(x)], 1e-14)


def test_inside_a_function_that_autograph_converts(caplog):
    @tf.function
    def run(x):
        def f(x):
            for _ in tf.range(2):
                x = x * tf.roll(x, 1, 0)
            return x

        return sparse.jacobian(f, x)(x)

    f = lambda x: x * tf.roll(x, 1, 0) ** 2 * tf.roll(x, 2, 0)
    assert_matrix(run(point()), by_rows(f, point()))
    assert "could not transform" not in caplog.text


@pytest.mark.parametrize("mode", [modes.eager, modes.xla])
def test_a_pole_spoils_only_its_own_entry(mode):
    f, x = lambda x: tf.sqrt(x[1:]) + x[:-1], tf.constant([0.0, 1, 0, 4, 1, 0])
    with tfgrads.enabled():
        found = mode(sparse.jacobian(f, x))(x).values
    np.testing.assert_array_equal(found, [1, 0.5, 1, np.inf, 1, 0.25, 1, 0.5, 1, np.inf])
