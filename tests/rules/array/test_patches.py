"""The sparse product that adds many patches back has a batched form, which pfor lacks."""

import numpy as np
import pytest
import tensorflow as tf


@pytest.mark.every_release
def test_the_gradient_of_many_patches_vectorizes_without_a_loop():
    x = tf.ones([1, 20, 20, 8])
    upstream = np.random.default_rng(0).normal(size=(3, 1, 18, 18, 72)).astype("float32")

    def gradient(g):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.image.extract_patches(x, [1, 3, 3, 1], [1] * 4, [1] * 4, "VALID")
        return tape.gradient(y, x, g)

    expected = np.zeros((3, 1, 20, 20, 8))
    for tap, (i, j) in enumerate(np.ndindex(3, 3)):
        expected[:, :, i : i + 18, j : j + 18] += upstream[..., 8 * tap : 8 * tap + 8]
    found = tf.vectorized_map(gradient, upstream, fallback_to_while_loop=False)
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
