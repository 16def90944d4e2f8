"""Our functions, samplers, layers and estimators under TensorFlow's process-wide settings.

The kernels run as plain ops, which spares their compilation. What a setting changes is the trace.
"""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, settings
from tfgrads import distribute, estimators, layers, random

SETTINGS = {
    "numpy_all": functools.partial(settings.numpy_behavior, "all"),
    "numpy_legacy": settings.numpy_behavior,
    "check_numerics": settings.checking_numerics,
}
SEED = (1, 2)


@tfgrads.custom_gradient
def with_gradient(x):
    return x * x, lambda g: 3 * g * x


@tfgrads.custom_jvp
def with_jvp(x):
    return x * x


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 3 * primals[0] * tangents[0]))


def score_function(x):
    draws = tf.constant([[0.5], [1.0], [3.0]], x.dtype)
    return estimators.expectation(lambda z: z * x, draws, lambda z: -tf.square(z - x))


PLAIN = {
    **{name: getattr(tfgrads, name) for name in ["log1psquare", "log_ndtr", "ndtri", "sigmoid"]},
    "sqrt": tfgrads.sqrt_with_finite_grads,
    "clip": lambda x: tfgrads.clip_by_value_preserve_gradient(x, 0.3, 0.6),
    "expectation": score_function,
    "vimco": lambda x: estimators.vimco(x * x, tf.math.log(x)),
    "custom_gradient": with_gradient,
    "custom_jvp": with_jvp,
    "value_and_gradient": lambda x: tfgrads.value_and_gradient(tf.sin, x)[1],
    "jvp": lambda x: tfgrads.jvp(tf.sin, [x], [x])[1],
    "psum": lambda x: distribute.psum(x * distribute.pbroadcast(x)),
}
OTHERS = {
    **{name: getattr(tfgrads, name) for name in ["log_cdf_laplace", "ndtr", "tanh"]},
    "log_igamma": lambda x: tfgrads.log_igamma(2.5, x) + tfgrads.log_igammac(2.5, x),
    "von_mises_cdf": lambda x: tfgrads.von_mises_cdf(x, x),
    "gamma": lambda x: random.gamma([3], SEED, x, x) + random.log_gamma([3], SEED, x),
    "beta": lambda x: random.beta([3], SEED, x, 2.0),
    "dirichlet": lambda x: x * random.dirichlet([3], SEED, x),
    "student_t": lambda x: random.student_t([3], SEED, 5 * x),
    "truncated_normal": lambda x: random.truncated_normal([3], SEED, x, x, -x, 2.0),
    "von_mises": lambda x: random.von_mises([3], SEED, x, 1.0),
    "closure": lambda x: tfgrads.value_and_gradient(lambda: x * x, x)[1],
    "hessian": lambda x: tfgrads.hessian(lambda x: tf.reduce_sum(x * x * x), x),
    "dense": lambda x: layers.DenseLocalReparameterization(3, seed=1)(tf.stack([x, 0 * x])),
    "summary": lambda x: layers.ActivationSummary("tanh")(x),
}
CASES = PLAIN | OTHERS


def value_and_slope(f):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return y, tape.gradient(y, x)

    return run


@pytest.mark.parametrize(
    ("name", "runner"),
    [*((name, "") for name in CASES), *((name, "graph") for name in [*PLAIN, "truncated_normal"])],
)
def test_no_setting_changes_a_value_or_a_slope(name, runner):
    # Without a dtype, this constant is a WeakTensor under NumPy's promotion rules.
    run = lambda runner: modes.mix(value_and_slope(CASES[name]), runner)(
        tf.constant([0.2, 0.5, 0.9])
    )
    with tfgrads.enabled(jit_compile=False):
        found = {}
        for setting, block in SETTINGS.items():
            with block():
                found[setting] = run(runner)
        expected = run("")
    for setting, results in found.items():
        for result, plain in zip(results, expected, strict=True):
            assert result.dtype == tf.float32, setting
            np.testing.assert_allclose(result, plain, 2e-6, err_msg=setting)
