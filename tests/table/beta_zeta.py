"""The incomplete beta function, the zeta function and the derivatives of log Γ."""

import tensorflow as tf

from tests.support.row import REAL, Row, uniform

SIGNED = uniform(2, 3, low=0.2, high=0.8) + [1, -1, -3]


def polygamma(x):
    return tf.math.polygamma(tf.constant([[0], [2]], x.dtype), x)


ROWS = [
    Row("Betainc", tf.math.betainc, [uniform(3), 2.0, uniform(3, low=0.2, high=0.8, seed=1)]),
    Row("Zeta", tf.math.zeta, [uniform(2, 1, low=1.5, high=4), uniform(3)]),
    Row("Lgamma", tf.math.lgamma, [SIGNED], dtypes=REAL),
    Row("Digamma", tf.math.digamma, [SIGNED], dtypes=REAL),
    Row("Polygamma", polygamma, [uniform(3, low=0.8, high=3)]),
]
