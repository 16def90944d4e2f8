"""Kummer's function M(a, b, −z) for z ≥ 0, by series whose terms soon keep one sign.

Every derivative of the scaled Bessel function I0e and of Dawson's integral is one of these.

Sources: DLMF 13.2.39 (Kummer's transformation) and 13.7.2 (the asymptotic series). Each series ends
at the first term below 1e-17 of the largest.
"""

import tensorflow as tf

from tfgrads._numerics.series.univariate import series


def reach(order: int) -> float:
    """The z from which `asymptotic` is exact in float64 for a derivative of this order."""
    return 44.0 + 4 * order


def convergent(a: float, b: float, z: tf.Tensor, end: float) -> tf.Tensor:
    """M(a, b, −z) = exp(−z) M(b − a, b, z), for z up to `end`."""
    return tf.exp(-z) * series(lambda k: (b - a + k) / (b + k) / (k + 1), z, end)


def asymptotic(a: float, b: float, z: tf.Tensor, start: float) -> tf.Tensor:
    """M(a, b, −z) over its leading term z⁻ᵃ Γ(b) / Γ(b − a), for z from `start` on."""
    return series(lambda k: (a + k) * (a - b + 1 + k) / (k + 1), 1 / z, 1 / start)
