"""The incomplete beta function, the zeta function and the derivatives of log Γ."""

import numpy as np
import tensorflow as tf

from tests.support.row import SINGLE_AND_DOUBLE, Row, uniform

WITH_HALF = ("float16", *SINGLE_AND_DOUBLE)
SIGNED = uniform(2, 3, low=0.2, high=0.8) - np.array([-1, 1, 3])


def betainc(a, x):
    """A fixed b halves the compilations. tests/numerics/test_beta.py varies it."""
    return tf.math.betainc(a, tf.constant(2, x.dtype), x)


def polygamma(x):
    return tf.math.polygamma(tf.constant([[0], [2]], x.dtype), x)


ROWS = [
    Row("Betainc", betainc, [1.3, uniform(3, low=0.2, high=0.8, seed=1)], compiles_kernels=True),
    Row("Zeta", tf.math.zeta, [uniform(2, 1, low=1.5, high=4), uniform(3)]),
    Row("Lgamma", tf.math.lgamma, [SIGNED], dtypes=WITH_HALF),
    Row("Digamma", tf.math.digamma, [SIGNED], dtypes=WITH_HALF),
    Row("Polygamma", polygamma, [uniform(3, low=0.8, high=3)]),
]
