"""`sparse.solve`, beside TensorFlow's dense solve."""

import gc
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import sparse
from tfgrads._numerics.systems import superlu

RNG = np.random.default_rng(0)
# Unordered, with one index twice and a zero on the diagonal.
INDICES = np.array([[3, 3], [0, 1], [1, 0], [1, 1], [2, 2], [2, 0], [0, 3], [2, 2], [3, 1]])
VALUES, B = tf.constant(RNG.uniform(1, 2, 9)), tf.constant(RNG.normal(size=(4, 2)))

solved = lambda values, b: sparse.solve(tf.SparseTensor(INDICES, values, [4, 4]), b)
densely = lambda values, b: tf.linalg.solve(tf.scatter_nd(INDICES, values, [4, 4]), b)


def of_scipy(matrix):
    matrix = scipy.sparse.coo_array(matrix)
    return tf.SparseTensor(np.stack([matrix.row, matrix.col], 1), matrix.data, matrix.shape)


def grid(size, ends=2.0):
    line = scipy.sparse.diags(
        [-1.0, [ends, *[2] * (size - 2), ends], -1.0], [-1, 0, 1], (size, size)
    )
    return scipy.sparse.kronsum(line, line)


def counting():
    return mock.patch.object(scipy.sparse.linalg, "splu", wraps=scipy.sparse.linalg.splu)


@pytest.mark.every_release
@pytest.mark.parametrize(
    "steps",
    [
        *("", "dynamic", "session", "reverse", "forward", "jacobian", "symbolic graph"),
        *("graph reverse", "graph forward", "reverse dynamic", "jacobian graph"),
        *("reverse forward", "forward reverse", "forward forward", "reverse jacobian"),
        *("graph reverse reverse", "reverse reverse reverse graph"),
    ],
)
def test_modes(steps, either_switch):
    order = modes.order_of(steps)
    for wrt in {(0,) * order, (1, 0, 0)[:order]}:
        found = modes.mix(lambda *x: tf.sin(solved(*x)), steps, wrt)(VALUES, B)
        plain = " ".join(
            x for x in steps.replace("symbolic", "reverse").split() if x in modes.DERIVATIVES
        )
        assert_close(found, modes.mix(lambda *x: tf.sin(densely(*x)), plain, wrt)(VALUES, B), 1e-10)


@pytest.mark.parametrize("mode", [modes.eager, modes.graph])
def test_transforms(mode, either_switch):
    def all_of(solve):
        loss = lambda values: tf.reduce_sum(solve(values, B) ** 2)
        wide = lambda b: solve(VALUES, tf.tile(b, [1, 3]))
        each = tfgrads.per_example_gradients(lambda s: loss(VALUES + s), VALUES, np.eye(9) / 9)
        series = tfgrads.directional_derivatives(loss, VALUES, VALUES[::-1], 3)
        return tfgrads.hessian(loss, VALUES), tfgrads.jacobian(wide, B), series, each

    assert_close(mode(lambda: all_of(solved))(), all_of(densely), 1e-9)


def test_a_matrix_for_each_member_of_a_vectorized_map():
    mapped = lambda solve: lambda v: tf.vectorized_map(lambda s: solve(v + s, B), VALUES[:3])
    with tfgrads.enabled():
        assert_close(*(modes.reverse(mapped(x))(VALUES) for x in (solved, densely)), 1e-10)


def test_complex(either_switch):
    values, b = tf.complex(VALUES, VALUES[::-1] - 1), tf.complex(B, B * B)
    for steps in ("", "reverse", "forward", "reverse reverse", "reverse forward"):
        run = lambda solve, steps=steps: modes.mix(lambda *x: tf.abs(solve(*x)), steps)(values, b)
        assert_close(run(solved), run(densely), 1e-10)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.complex64])
@pytest.mark.parametrize("mode", [modes.eager, modes.graph])
def test_dtypes_and_vectors(dtype, mode):
    found = mode(solved)(tf.cast(VALUES, dtype), tf.cast(B[:, 0], dtype))
    assert found.dtype == dtype
    assert_close(
        tf.cast(found, tf.complex128), densely(VALUES, B)[:, 0], 0.05 if dtype.size == 2 else 1e-5
    )


def test_empty():
    assert sparse.solve(tf.sparse.eye(0), tf.zeros([0])).shape == [0]
    assert sparse.solve(tf.sparse.eye(2), tf.zeros([2, 0])).shape == [2, 0]


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "graph reverse", "reverse reverse"])
def test_one_factorization_serves_the_derivatives(steps):
    with counting() as splu:
        modes.mix(lambda values: solved(values, B) ** 2, steps)(VALUES)
    assert splu.call_count == 1


def test_each_call_of_a_graph_has_its_own_gradient(monkeypatch):
    monkeypatch.setattr(superlu, "_MOST_ENTRIES_OF_EACH", 0)
    twice = lambda solve: modes.reverse(lambda v: solve(v, B) * solve(v * v, B))(VALUES)
    assert_close(twice(modes.graph(solved)), twice(densely), 1e-11)
    looped = lambda solve: lambda v: tf.scan(lambda b, s: solve(v + s, b), VALUES[:6], B)
    assert_close(*(modes.mix(looped(x), "reverse graph")(VALUES) for x in (solved, densely)), 1e-10)


def test_factors_go_with_their_function():
    count = lambda: sum(isinstance(x, superlu.Factors) for x in gc.get_objects())
    settle = lambda: (gc.collect(), gc.collect(), solved(VALUES, B), solved(VALUES, B))
    settle()
    before = count()
    for _ in range(6):
        modes.graph(modes.reverse(lambda v: solved(v, B)))(VALUES)
    settle()
    assert count() <= before + 1


@pytest.mark.slow
def test_a_process_frees_its_factors_and_ends_quietly():
    code = """if True:
        import resource, tensorflow as tf, tfgrads
        from tests.sparse.test_solve import grid, of_scipy
        a = of_scipy(grid(150))
        f = tf.function(lambda s: tfgrads.sparse.solve(a * s, tf.ones(22500, tf.float64)))
        run = lambda n: [f(tf.constant(s + n, tf.float64)) for s in range(n)]
        peak = lambda n: run(n) and resource.getrusage(0).ru_maxrss
        first = peak(10)
        assert peak(40) - first < 100_000
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr


@pytest.mark.parametrize("mode", [modes.eager, modes.graph])
@pytest.mark.parametrize(
    "matrix",
    [
        [[1.0, 2], [2, 4]],
        [[1.0, 2, 3], [0, 0, 1], [0, 0, 2]],
        np.zeros((2, 2)),
        np.arange(1, 10).reshape(3, 3) / 10,
        [[1, 0], [np.nan, 1]],
        [[np.inf, 0], [0, 1]],
        0.1 * grid(40, ends=1.0),
    ],
    ids=["exactly", "structurally", "empty", "but for rounding", "nan", "infinite", "neumann"],
)
def test_a_singular_matrix_raises(matrix, mode):
    a = of_scipy(matrix)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a is singular"):
        mode(lambda b: sparse.solve(a, b))(tf.ones(a.shape[0], tf.float64))


@pytest.mark.parametrize("shift", [0, 1.3], ids=["dominant", "indefinite"])
def test_units_do_not_matter(shift):
    matrix = grid(20) - shift * scipy.sparse.identity(400)
    rows, columns = 10.0 ** RNG.uniform(-8, 8, (2, 400))
    x = RNG.uniform(1, 2, 400)
    for r, c in ((1.0, 1.0), (1e-200, 1.0), (rows, 1.0), (rows, columns)):
        r, c = np.broadcast_to(r, 400), np.broadcast_to(c, 400)
        a = scipy.sparse.diags(r) @ matrix @ scipy.sparse.diags(c)
        assert_close(sparse.solve(of_scipy(a), r * (matrix @ x)) * c, x, 1e-8)


@pytest.mark.parametrize("size", [1000, 50_000])
def test_a_dense_column_keeps_the_general_ordering(size):
    border = scipy.sparse.coo_array((np.full(size, 1e-6), ([0] * size, range(size))), (size, size))
    a = of_scipy(scipy.sparse.identity(size) + border + border.T)
    with counting() as splu:
        sparse.solve(a, np.ones(size))
    assert splu.call_args.kwargs == {}


def test_a_long_rod_is_not_taken_for_singular():
    size = 200_000
    a = of_scipy(scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (size, size)))
    places = np.arange(1.0, size + 1)
    assert_close(sparse.solve(a, np.ones(size)), places * (size + 1 - places) / 2, 1e-6)


def test_xla_and_saving_are_refused(tmp_path):
    with pytest.raises(NotImplementedError, match=r"SciPy.*XLA"):
        modes.xla(solved)(VALUES, B)
    with pytest.raises(NotImplementedError, match="SavedModel"):
        modes.saved_and_loaded(solved, [VALUES, B], tmp_path)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (tf.eye(2), [1.0, 2], TypeError, "a must be a tf.SparseTensor"),
        (tf.sparse.eye(2, dtype=tf.int32), [1, 2], TypeError, "a must have a float"),
        (tf.sparse.eye(4), B, TypeError, "b is float64, but a is float32"),
        (tf.sparse.eye(2), 1.0, ValueError, "b must be a vector or a matrix"),
        (tf.sparse.eye(2), [1.0, 2, 3], ValueError, "a must be square"),
        (tf.sparse.eye(2, 3), [1.0, 2], ValueError, "a must be square"),
    ],
)
def test_bad_input(a, b, error, message):
    with pytest.raises(error, match=message):
        sparse.solve(a, b)


def test_shapes_that_differ_only_when_the_graph_runs():
    with pytest.raises(tf.errors.InvalidArgumentError, match="a must be square"):
        modes.dynamic(solved)(VALUES, tf.ones([5], tf.float64))
