"""Any pattern gives its entries back, from few passes."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from tests.sparse.support import assert_matrix, by_rows, point
from tests.support import modes
from tfgrads import sparse
from tfgrads._transforms.sparsity import colouring, compression
from tfgrads._transforms.sparsity.compression import Compression


def recovered(matrix, is_symmetric=False, may_go_forward=True):
    """By NumPy alone."""
    plan = Compression.of(scipy.sparse.csr_array(matrix != 0), is_symmetric, may_go_forward)
    values = np.full(plan.pattern.nnz, np.nan)
    for sweep in plan.sweeps:
        seeds = sweep.colours[:, None] == np.arange(sweep.count)
        products = (matrix if sweep.is_forward else matrix.T) @ seeds
        values[sweep.entries] = products[sweep.places, sweep.passes]
    np.testing.assert_array_equal(values, matrix[matrix != 0])
    return plan


@pytest.mark.parametrize("seed", range(60))
def test_random_patterns(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 90, 2)
    matrix = rng.normal(size=(height, width)) * (
        rng.random((height, width)) < rng.random() ** 3 / 3
    )
    matrix[rng.integers(0, height, seed % 3)] = 1
    matrix[:, rng.integers(0, width, seed % 4)] = 2
    assert recovered(matrix).passes <= recovered(matrix, may_go_forward=False).passes <= height
    square = matrix[:width, :height]
    square = square + square.T
    np.fill_diagonal(square, seed % 2)
    recovered(square, is_symmetric=True)


def test_too_many_pairs_to_count(monkeypatch):
    monkeypatch.setattr(colouring, "_MOST_PAIRS", 0)
    monkeypatch.setattr(colouring, "_MOST_VISITS", 0)
    assert recovered(np.eye(30) + np.eye(30, k=1) + np.eye(30, k=-1)).passes == 3


@pytest.mark.parametrize(
    ("f", "passes"),
    [
        (lambda x: x[2:] * x[1:-1] * x[:-2], 3),
        (lambda x: tf.concat([x * x, [tf.reduce_sum(tf.sin(x))]], 0), 2),
        (lambda x: x[0] * x[1:], 2),
        (lambda x: tf.concat([x[0] * x[1:], [tf.reduce_sum(tf.sin(x))]], 0), 3),
        (lambda x: tf.ones_like(x), 0),
    ],
    ids=["a band", "a dense row", "a dense column", "both", "none"],
)
@pytest.mark.parametrize("most_held", [2**26, 0])
def test_passes(f, passes, most_held, monkeypatch):
    monkeypatch.setattr(compression, "_MOST_HELD", most_held)
    x = point(size=60)
    jacobian = sparse.jacobian(f, x)
    assert jacobian.passes == passes
    assert_matrix(jacobian(x), by_rows(f, x))


def test_products_that_are_mostly_empty_are_not_held(monkeypatch):
    monkeypatch.setattr(compression, "_MOST_HELD", 0)
    f, x = lambda x: tf.concat([tf.nn.softmax(x[:12]), x[12:] ** 2], 0), point(size=200)
    assert_matrix(sparse.jacobian(f, x)(x), by_rows(f, x))


def test_a_mixed_model_with_crossed_effects():
    rng = np.random.default_rng(0)
    design, subject, item = rng.normal(size=(900, 3)), *(rng.integers(0, n, 900) for n in (150, 6))

    def loss(x):
        fixed, scale, a, b = tf.split(x, [3, 1, 150, 6])
        eta = tf.linalg.matvec(design, fixed) + tf.gather(a, subject) + tf.gather(b, item)
        return tf.reduce_sum(tf.nn.softplus(eta)) + tf.tensordot(a, a, 1) * tf.exp(scale[0])

    x = point(size=160) / 4
    hessian = sparse.hessian(loss, x)
    assert hessian.passes <= 3 + 1 + 6 + 1
    found = tf.sparse.to_dense(hessian(x)).numpy()
    assert (found == found.T).all()
    assert_matrix(hessian(x), by_rows(modes.reverse(loss), x))


def test_a_hessian_that_a_custom_gradient_makes_unsymmetric():
    reversed_ = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: -3 * g))
    loss = lambda x: tf.reduce_sum(tf.sin(reversed_(x[1:]) * x[:-1] + x[0]))
    x = point(size=100)
    hessian = sparse.hessian(loss, x)
    assert_matrix(hessian(x), by_rows(modes.reverse(loss), x))
    assert hessian.passes <= 5
