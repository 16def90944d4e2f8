"""Gauss–Legendre quadrature on [0, 1] in float64, for a vector of integrals at once."""

import numpy as np
import tensorflow as tf


class Quadrature:
    """Evaluate an integrand at `nodes`, a column, to get a matrix with a column per integral."""

    def __init__(self, count: int) -> None:
        roots, weights = np.polynomial.legendre.leggauss(count)
        self._nodes, self._weights = (roots + 1) / 2, weights / 2
        self.nodes = tf.constant(self._nodes[:, None])

    def moments(self, values: tf.Tensor, count: int) -> list[tf.Tensor]:
        """∫ uᵏ f(u) du for each k below `count`, from the values of f."""
        weights = self._weights * self._nodes ** np.arange(count)[:, None]
        # XLA runs a matrix product twice as fast as the same sums.
        return tf.unstack(tf.matmul(tf.constant(weights), values))

    def integral(self, values: tf.Tensor) -> tf.Tensor:
        return self.moments(values, 1)[0]
