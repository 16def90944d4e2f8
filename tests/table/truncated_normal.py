"""The truncated normal sampler."""

import numpy as np
import tensorflow as tf

from tests.support.growth import use
from tests.support.row import Row, uniform


def fixed_quantiles(*parameters):
    """A product, plus the change in the draws' quantiles, which is 0 if the rule is right.

    The draws themselves cannot be checked by differences: rejection does not keep the quantile.
    """
    draws = tf.random.stateless_parameterized_truncated_normal([2, 2, 3], [1, 2], *parameters)
    mean, stddev, low, high, draws = (tf.cast(x, tf.float64) for x in (*parameters, draws))
    at_low, at_high, at_draws = (
        tf.math.erf((x - mean) / stddev / 2**0.5) for x in (low, high, draws)
    )
    quantile = (at_draws - at_low) / (at_high - at_low)
    total = mean * stddev * low * high + (quantile - tf.stop_gradient(quantile))
    return tf.cast(total, parameters[0].dtype)


def large_draws(count):
    parameters = [uniform(count, seed=seed) + shift for seed, shift in enumerate([-1, 0, -2, 1])]
    yield use("StatelessParameterizedTruncatedNormal", parameters, shape=[count], seed=[1, 2])


ROWS = [
    Row(
        "StatelessParameterizedTruncatedNormal",
        fixed_quantiles,
        [np.array([[0.25], [-0.5]]), np.array([0.75, 1.0, 1.5]), -1.0, np.array([[0.5, 1.0, 2.0]])],
        dtypes=("float16", "float32", "float64"),
        grow=large_draws,
    )
]
