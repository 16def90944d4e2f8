import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.linear import assert_adjoint, assert_gradient, pulled_back
from tests.support.row import complex_uniform, uniform
from tests.table.images import traced
from tests.table.sparse import X, Y, first, second

sparse = tf.sparse
UNORDERED = [[1, 2, 0], [0, 0, 1], [1, 0, 1], [0, 2, 0], [1, 2, 1]]


def cube(values, side=3):
    return tf.SparseTensor(UNORDERED, values, [side] * 3)


LINEAR = {
    "add": lambda s: sparse.add(sparse.reorder(s), sparse.transpose(s)),
    "slice": lambda s: sparse.slice(s, [0, 1, 0], [2, 2, 2]),
    "split": lambda s: sparse.split(s, 2, -2)[1],
    "concat": lambda s: sparse.concat(-1, [s, sparse.slice(s, [0] * 3, [1] * 3), s], True),
    "sum": lambda s: sparse.reduce_sum(s, [0, -1], output_is_sparse=True),
    "kept sum": lambda s: sparse.reduce_sum(s, 1, keepdims=True, output_is_sparse=True),
    "total": lambda s: sparse.reduce_sum(s, output_is_sparse=True),
    "product": lambda s: s * tf.cast([2, 3, 4], s.dtype)[:, None],
    "scaled": lambda s: s / tf.cast(4, s.dtype),
    "filled": lambda s: sparse.fill_empty_rows(s, 2)[0],
}


@pytest.mark.parametrize("x", [X, complex_uniform(5)], ids=["real", "complex"])
@pytest.mark.parametrize("name", LINEAR)
def test_unordered_entries_in_three_dimensions(name, x):
    if name in ("product", "scaled"):  # These kernels take no complex values.
        x = x.real
    assert_adjoint(lambda x: LINEAR[name](cube(x)).values, x, 1e-13)


@pytest.mark.parametrize("name", LINEAR)
def test_no_entries(name):
    f = lambda x: LINEAR[name](tf.SparseTensor(np.zeros([0, 3]), x, [3] * 3)).values ** 2
    assert modes.mix(f, "reverse reverse")(tf.zeros([0])).shape == [0]


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("axis", [None, [], 1, [2, -3]], ids=str)
@pytest.mark.parametrize("reduce", [sparse.reduce_sum, sparse.reduce_max])
def test_reductions_over_any_axes(reduce, axis, is_sparse):
    def f(x):
        axes = axis if axis is None else tf.constant(axis, tf.int32)
        y = reduce(cube(x), axes, output_is_sparse=is_sparse)
        return (y.values if is_sparse else y) ** 3

    assert_gradient(f, X, 1e-6, 1e-8)
    assert_gradient(modes.reverse(f), X, 1e-6, 1e-8)


def test_tied_maxima_share_the_gradient():
    f = lambda x: sparse.reduce_max(first(x), 1)
    assert modes.reverse(f)(tf.constant([2.0, 2, -1, 0, 3])).numpy().tolist() == [0.5, 0.5, 1, 0, 1]


def test_a_sum_under_the_threshold_has_no_gradient():
    y = tf.constant([-X[0], 0.01, 5])
    assert_gradient(lambda x: sparse.add(first(x), second(y), 0.05).values, X, 1e-6, 1e-8)
    squares = modes.reverse(lambda y: sparse.add(first(X), second(y), 0.05).values ** 2)
    assert_gradient(squares, y, 1e-6, 1e-8)


def test_softmax_of_unordered_entries():
    assert_gradient(lambda x: sparse.softmax(cube(x)).values, X, 1e-6, 1e-8)


def test_softmax_of_saturated_and_masked_logits():
    x = tf.constant([30, 0, 1, -np.inf, 2], tf.float32)
    f = lambda x: sparse.softmax(first(x)).values
    [actual] = pulled_back(f, [x], np.array([3, 1, 1, 7, 1], "f"))
    np.testing.assert_allclose(actual, np.array([2, -2, 0, 0, 0]) * np.exp(-30), rtol=1e-5)


@pytest.mark.parametrize(
    ("indices", "values"),
    [(2, 1.5), ([0, 3], 1.5), ([[3], [1]], 1.5), ([3, 0], [1.5, 2]), ([1, 3, 1], [1.0, 2, 3])],
    ids=["scalar index", "shared value", "matrix of indices", "flat indices", "repeated index"],
)
def test_every_form_of_to_dense(indices, values):
    def f(values, default):
        return tf.raw_ops.SparseToDense(
            sparse_indices=indices,
            output_shape=[4],
            sparse_values=values,
            default_value=default,
            validate_indices=False,
        )

    assert_adjoint(lambda values: f(values, 0.5), values, 1e-6)
    assert_adjoint(lambda default: f(values, default), 0.5, 1e-6)


def test_the_default_value_loses_no_digits():
    f = lambda default: sparse.to_dense(tf.SparseTensor([[0]], [1.0], [2]), default) * [1e8, 1]
    assert modes.reverse(f)(tf.constant(0.5)) == 1


def test_a_quotient_whose_divisor_has_no_square():
    f = lambda y: (first(tf.fill([5], 1e30)) / y).values
    np.testing.assert_allclose(modes.reverse(f)(tf.constant(1e25)), -5e-20, rtol=1e-6)


def test_a_tie_between_two_tensors_goes_to_the_first():
    f = traced(lambda x, y: sparse.maximum(first(x), second(y)).values)
    actual = pulled_back(f, [tf.zeros([5]), tf.zeros([3])], tf.ones([6]))
    assert [g.numpy().tolist() for g in actual] == [[1] * 5, [0] * 3]


def test_ragged_rows_that_are_filled():
    def f(x):
        fill = tf.raw_ops.RaggedFillEmptyRows
        return fill(value_rowids=[0, 0, 2], values=x[:3], nrows=4, default_value=x[3])[1]

    assert_adjoint(f, uniform(4), 1e-13)


def test_nothing_is_densified():
    """The same entries in a cube of 10¹⁸ cells, even one face of which would not fit in memory."""

    def loss(x, side):
        s = sparse.reorder(cube(x, side))
        s = sparse.softmax(sparse.add(s, sparse.transpose(s)) * Y[0])
        s = sparse.concat(1, sparse.split(sparse.slice(s, [0] * 3, [side] * 3), 2, 1))
        s = sparse.reduce_max(s, 0, output_is_sparse=True)
        return sparse.reduce_sum(s, 1, output_is_sparse=True).values ** 2

    hessian = modes.mix(lambda x, side: loss(x, side) * x[0], "reverse reverse")
    assert_close(hessian(tf.constant(X), 10**6), hessian(tf.constant(X), 3), 1e-13)
