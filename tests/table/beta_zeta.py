"""The incomplete beta function, the zeta function and the derivatives of log Γ."""

import numpy as np
import tensorflow as tf

from tests.support.growth import use
from tests.support.row import SINGLE_AND_DOUBLE, Row, uniform

WITH_HALF = ("float16", *SINGLE_AND_DOUBLE)
SIGNED = uniform(2, 3, low=0.2, high=0.8) - np.array([-1, 1, 3])


def large_beta(count):
    a, b = (uniform(count, low=0.5, high=12, seed=seed) for seed in (0, 1))
    yield use("Betainc", [a, b, uniform(count, low=0.05, high=0.95)], label="x alone")


def large_polygamma(count):
    yield use("Polygamma", [uniform(count, low=0.8, high=3)], a=tf.constant(2.0))


def polygamma(x):
    return tf.math.polygamma(tf.constant([[0], [2]], x.dtype), x)


ROWS = [
    Row(
        "Betainc",
        tf.math.betainc,
        [1.3, 2.0, uniform(3, low=0.2, high=0.8, seed=1)],
        compiles_kernels=True,
        grow=large_beta,
    ),
    Row("Zeta", tf.math.zeta, [uniform(2, 1, low=1.5, high=4), uniform(3)]),
    Row("Lgamma", tf.math.lgamma, [SIGNED], dtypes=WITH_HALF),
    Row("Digamma", tf.math.digamma, [SIGNED], dtypes=WITH_HALF),
    Row("Polygamma", polygamma, [uniform(3, low=0.8, high=3)], grow=large_polygamma),
]
