"""Softmax and the cross entropies where differences cannot check them: saturated or masked."""

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes, oracle
from tests.support.linear import pulled_back

INF = np.inf
LABELS = [1.0, 0.0, 0.0]


def log_p(x, k):
    return x[k] - mp.log(mp.fsum(map(mp.exp, x)))


def dense_loss(labels):
    return lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.constant(labels, x.dtype), x)


def sparse_loss(labels):
    return lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)


FUNCTIONS = {
    "softmax": (lambda x: tf.nn.softmax(x)[0], lambda x: mp.exp(log_p(x, 0))),
    "log_softmax": (lambda x: tf.nn.log_softmax(x)[0], lambda x: log_p(x, 0)),
    "dense": (dense_loss(LABELS), lambda x: -log_p(x, 0)),
    "sparse": (lambda x: sparse_loss([0])(x[None])[0], lambda x: -log_p(x, 0)),
}


def along(f, x, directions):
    """f(x + Σ tᵢ dᵢ), and the t's at which to differentiate it."""
    moved = lambda *t: f(x + sum(s * tf.constant(d, x.dtype) for s, d in zip(t, directions)))  # noqa: B905
    return moved, [tf.zeros([], x.dtype) for _ in directions]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("steps", "dtype", "top"),
    [
        ("reverse", "float32", 2.5),
        ("reverse", "float32", 12.0),
        ("reverse graph", "float32", 20.0),
        ("reverse xla", "float64", 40.0),
        ("forward", "float32", 20.0),
        ("reverse reverse", "float32", 20.0),
        ("reverse forward", "float32", 20.0),
        ("reverse reverse reverse", "float64", 40.0),
    ],
)
def test_saturated_logits_keep_every_digit(name, steps, dtype, top):
    f, exact = FUNCTIONS[name]
    x, order = [top, 0.0, 1.0], modes.order_of(steps)
    for axes in [(0, 0, 0), (1, 2, 0)][: 2 if order > 1 else 1]:
        moved, origin = along(f, tf.constant(x, dtype), np.eye(3)[list(axes[:order])])
        expected = oracle.derivative(lambda *x: exact(x), axes[:order], *x, digits=120)
        actual = modes.mix(moved, steps, range(order))(*origin)
        np.testing.assert_allclose(actual, float(expected), 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "steps", ["reverse", "reverse graph", "reverse reverse", "reverse forward"]
)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.sqrt(tf.nn.softmax(x))[0, :2] + tf.reduce_sum(tf.sqrt(tf.nn.softmax(x))[0]),
        lambda x: tf.nn.log_softmax(x)[0, :2] ** 2,
        lambda x: sparse_loss([0] * x.shape[0])(x)[:1] ** 2,
        lambda x: dense_loss(np.eye(x.shape[1])[[1] * x.shape[0]])(x)[:1],
    ],
    ids=FUNCTIONS,
)
def test_masked_classes_and_unused_rows_change_nothing(f, steps):
    def weighted(x):
        return tf.reduce_sum(f(x * tf.constant([1.0, 2, 3], x.dtype)[: x.shape[1]]))

    kept = tf.constant([[1.0, 0.25]], tf.float64)
    masked = tf.constant([[1.0, 0.25, -INF], [-INF] * 3], tf.float64)
    expected = modes.mix(weighted, steps)(kept)
    np.testing.assert_allclose(modes.mix(weighted, steps)(masked), np.pad(expected, (0, 1)), 1e-12)


@pytest.mark.every_release
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("steps", "top"),
    [
        ("reverse graph", 1.5),
        ("reverse graph", 20.0),
        ("reverse graph xla", 20.0),
        ("forward graph", 20.0),
        ("reverse jacobian graph", 1.5),
        ("reverse forward graph", 20.0),
        ("graph reverse reverse", 20.0),
        ("symbolic symbolic symbolic graph", 20.0),
    ],
)
def test_saturation_in_graphs(name, steps, top):
    test_saturated_logits_keep_every_digit(name, steps, "float32", top)


@pytest.mark.every_release
@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "graph reverse"])
def test_labels_need_not_sum_to_one(steps):
    x, labels = np.array([[1.0, 0, -0.5]]), np.array([[1.0, 0, 1.5]])
    p = np.exp(x) / np.exp(x).sum()
    actual = modes.mix(dense_loss(labels), steps)(tf.constant(x))
    np.testing.assert_allclose(actual, p * labels.sum() - labels, 1e-12)


@pytest.mark.parametrize("steps", ["reverse", "reverse dynamic"])
@pytest.mark.parametrize("f", [tf.nn.softmax, tf.nn.log_softmax, sparse_loss(np.zeros(0, "int32"))])
def test_an_empty_batch(f, steps):
    assert modes.mix(f, steps)(tf.zeros([0, 3])).shape == (0, 3)


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize("g", [2.0, [[2.0], [3.0]]])
def test_an_upstream_gradient_that_is_broadcast_over_the_classes(g, run):
    x = tf.constant([[1.0, 0, 2], [0, 1, 0]])
    [gradient] = run(lambda x: pulled_back(tf.nn.softmax, [x], g))(x)
    np.testing.assert_allclose(gradient, np.zeros([2, 3]), atol=1e-6)


def test_softsign_of_a_huge_number():
    slope = modes.reverse(lambda x: 1e30 * tf.nn.softsign(x))(tf.constant(1e20))
    np.testing.assert_allclose(slope, 1e-10, 1e-6)
