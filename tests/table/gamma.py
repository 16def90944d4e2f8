"""The incomplete gamma functions and the gamma samplers."""

import numpy as np
import tensorflow as tf

from tests.support.growth import use
from tests.support.row import Row, uniform

# Broadcast against each other, these reach all three expansions.
PAIR = (np.array([[0.7], [12.5]]), np.array([0.9, 6.0, 11.0]))
SAMPLERS = {
    "RandomGamma": {"shape": [2], "seed": 1, "seed2": 2},
    "StatelessRandomGammaV2": {"shape": [2, 3], "seed": [1, 2]},
    "StatelessRandomGammaV3": {
        "shape": [2, 3],
        "key": np.array([1], np.uint64),
        "counter": np.array([2, 3], np.uint64),
        "alg": 1,
    },
}


def incomplete_gammas(a, x):
    return tf.math.igamma(a, x) + 3 * tf.math.igammac(a, x) + tf.raw_ops.IgammaGradA(a=a, x=x)


def sample_slope(x):
    """A fixed shape saves most of the compilations. tests/rules/random/test_gamma.py varies it."""
    return tf.raw_ops.RandomGammaGrad(alpha=tf.constant(PAIR[0], x.dtype), sample=x)


def square_plus_change_in_quantiles(alpha):
    """The draws' quantiles are constant to every order if, and only if, the rule is right.

    The draws themselves cannot be checked by differences: rejection does not keep the quantile.
    """
    draws = [getattr(tf.raw_ops, op)(alpha=alpha, **rest) for op, rest in SAMPLERS.items()]
    quantiles = tf.math.igamma(tf.cast(alpha, tf.float64), tf.cast(tf.stack(draws), tf.float64))
    return alpha * alpha + tf.cast(quantiles - tf.stop_gradient(quantiles), alpha.dtype)


def large_gammas(count):
    a, x = (uniform(count, low=0.5, high=12, seed=seed) for seed in (0, 1))
    for op in ("Igamma", "Igammac"):
        yield use(op, [a, x])
        yield use(op, [x], label="x alone", a=tf.constant(a, tf.float32))


def large_draws(count):
    for op, rest in SAMPLERS.items():
        shape = tf.constant([] if op == "RandomGamma" else [count], tf.int32)
        yield use(op, [uniform(count, low=0.5, high=12)], **rest | {"shape": shape})


ROWS = [
    Row(
        ("Igamma", "Igammac", "IgammaGradA"),
        incomplete_gammas,
        PAIR,
        compiles_kernels=True,
        grow=large_gammas,
    ),
    Row("RandomGammaGrad", sample_slope, PAIR[1:], compiles_kernels=True),
    Row(
        tuple(SAMPLERS),
        square_plus_change_in_quantiles,
        [np.array([0.8, 2.0, 14.0])],
        dtypes=("float16", "float32", "float64"),
        skip={"xla": "XLA has no CPU kernel for a gamma sampler"},
        compiles_kernels=True,
        grow=large_draws,
    ),
]
