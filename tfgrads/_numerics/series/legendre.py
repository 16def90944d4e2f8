"""Gauss–Legendre quadrature on [0, 1].

With n nodes it is exact for polynomials of degree 2n − 1 (DLMF §3.5(v)).
"""

import numpy as np


def nodes_and_weights(count: int) -> tuple[np.ndarray, np.ndarray]:
    roots, weights = np.polynomial.legendre.leggauss(count)
    return (roots + 1) / 2, weights / 2
