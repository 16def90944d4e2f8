"""The sparse product that adds patches back has a batched form, which programs share."""

import numpy as np
import pytest
import tensorflow as tf

from tfgrads import _internals


@pytest.mark.every_release
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("values_vary", [False, True])
def test_other_sparse_products_still_vectorize(adjoint, values_vary):
    _internals.vectorize_sparse_products()
    a, factors = tf.sparse.from_dense([[0.0, 2], [3, 4]]), tf.reshape(tf.range(18.0), [3, 2, 3])

    def product(b):
        scaled = a.with_values(a.values * (b[0, 0] if values_vary else 1))
        return tf.sparse.sparse_dense_matmul(scaled, b, adjoint_a=adjoint)

    np.testing.assert_array_equal(tf.vectorized_map(product, factors), list(map(product, factors)))
