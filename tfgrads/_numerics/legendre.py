"""Gauss–Legendre quadrature on [0, 1]."""

import numpy as np


def nodes_and_weights(count: int) -> tuple[np.ndarray, np.ndarray]:
    roots, weights = np.polynomial.legendre.leggauss(count)
    return (roots + 1) / 2, weights / 2
