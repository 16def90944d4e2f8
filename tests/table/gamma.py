"""The incomplete gamma functions and the gamma samplers."""

import numpy as np
import tensorflow as tf

from tests.support.row import Row

# Broadcast against each other, these reach all three expansions.
PAIR = (np.array([[0.7], [12.5]]), np.array([0.9, 6.0, 11.0]))
SHAPES = np.array([0.8, 2.0, 14.0])
NO_KERNEL = {"xla": "XLA has no CPU kernel for a gamma sampler"}


def sampler(op, **arguments):
    """α², plus the change in the draws' quantiles, which is 0 to every order if the rule is right.

    The draws themselves cannot be checked by differences: rejection does not keep the quantile.
    """

    def f(alpha):
        draws = getattr(tf.raw_ops, op)(alpha=alpha, **arguments)
        quantile = tf.math.igamma(tf.cast(alpha, tf.float64), tf.cast(draws, tf.float64))
        return alpha * alpha + tf.cast(quantile - tf.stop_gradient(quantile), alpha.dtype)

    return Row(op, f, [SHAPES], dtypes=("float16", "float32", "float64"), skip=NO_KERNEL)


ROWS = [
    Row(("Igamma", "Igammac"), lambda a, x: tf.math.igamma(a, x) - tf.math.igammac(a, 2 * x), PAIR),
    Row("IgammaGradA", lambda a, x: tf.raw_ops.IgammaGradA(a=a, x=x), PAIR),
    Row("RandomGammaGrad", lambda a, x: tf.raw_ops.RandomGammaGrad(alpha=a, sample=x), PAIR),
    sampler("RandomGamma", shape=[2], seed=1, seed2=2),
    sampler("StatelessRandomGammaV2", shape=[2, 3], seed=[1, 2]),
    sampler(
        "StatelessRandomGammaV3",
        shape=[2, 3],
        key=np.array([1], np.uint64),
        counter=np.array([2, 3], np.uint64),
        alg=1,
    ),
]
