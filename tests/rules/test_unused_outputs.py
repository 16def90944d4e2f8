"""An output that nothing uses costs nothing, whether or not TensorFlow caches its zeros."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes

pytestmark = pytest.mark.every_release
rng = np.random.default_rng(0)
# TensorFlow caches zeros of up to 10,000 elements.
SIZES = pytest.mark.parametrize("classes", [100, 101])


def ctc(logits):
    steps, batch, _ = logits.shape
    labels = tf.sparse.from_dense(np.tile([[3, 1, 4, 1, 5]], [batch, 1]).astype("int32"))
    return tf.nn.ctc_loss(labels, logits, None, tf.fill([batch], steps), blank_index=-1)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "graph reverse"])
@pytest.mark.parametrize("shape", [(100, 1, 100), (100, 1, 101), (200, 16, 29)])
def test_ctc_beside_stock(shape, steps):
    logits = tf.constant(rng.normal(size=shape), tf.float32)
    with tfgrads.enabled(False):
        expected = modes.reverse(ctc)(logits)
    assert_allclose(modes.mix(ctc, steps)(logits), expected, 1e-6)


@SIZES
@pytest.mark.parametrize("is_sparse", [False, True])
def test_cross_entropies(classes, is_sparse):
    logits, labels = tf.constant(rng.normal(size=(100, classes))), np.arange(100)
    if is_sparse:
        loss = lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)
    else:
        loss = lambda x: tf.nn.softmax_cross_entropy_with_logits(np.eye(classes)[labels], x)
    assert_allclose(
        modes.reverse(loss)(logits), tf.nn.softmax(logits) - np.eye(classes)[labels], 1e-10
    )


@pytest.mark.parametrize("channels", [10_000, 10_001])
def test_batch_normalization_beside_stock(channels):
    x, ones = tf.constant(rng.normal(size=(3, 1, 1, channels)), tf.float32), tf.ones(channels)
    f = lambda x: tf.compat.v1.nn.fused_batch_norm(x, ones, ones)[0] ** 3
    with tfgrads.enabled(False):
        expected = modes.reverse(f)(x)
    assert_allclose(modes.reverse(f)(x), expected, 1e-4, 1e-4)


@SIZES
def test_zeros_that_a_tape_follows_are_used(classes):
    """A product with the Hessian, by differentiating a pullback at a cotangent of 0."""
    logits = tf.constant(rng.normal(size=(100, classes)))
    gradient = modes.reverse(lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([0] * 100, x))
    v, p = rng.normal(size=logits.shape), tf.nn.softmax(logits).numpy()
    pullback = tfgrads.vjp(gradient, logits)[1]
    found = tfgrads.vjp(lambda u: pullback(u)[0], tf.zeros_like(logits))[1](v)[0]
    assert_allclose(found, p * (v - np.sum(p * v, 1, keepdims=True)), 1e-9, 1e-14)
