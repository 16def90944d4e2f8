"""TensorFlow Probability gains our gradients wherever it uses the registry."""

import importlib.util
import json

import numpy as np
import pytest
from scipy import stats

from tests.support import gamma, oracle
from tests.support.process import python

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow_probability") is None, reason="needs the tfp extra"
)

PROGRAM = """
import json
import tensorflow as tf
import tfgrads.register
from tensorflow_probability import distributions as tfd

# The import above found the rules on. This finds TensorFlow Probability imported.
tfgrads.disable()
tfgrads.enable()

def slope(f):
    return lambda x: tfgrads.value_and_gradient(f, x)[1]

def moment(distribution, power):
    return tf.reduce_mean(distribution.sample(100_000, seed=(1, 2)) ** power)

def traced(f):
    return tf.function(f, autograph=False).get_concrete_function

one = tf.constant(1, tf.float64)
gamma_square = lambda a: moment(tfd.Gamma(a, one), 2)
found = {
    "cdf curvature": slope(slope(lambda a: tfd.Gamma(a, one).cdf(1)))(2 * one),
    "cdf at 0": slope(lambda rate: tfd.Gamma(one / 2, rate).cdf(0))(one),
    "gamma sample": slope(gamma_square)(2 * one),
    "large shape": slope(lambda a: moment(tfd.Gamma(a, 1.0), 1))(tf.constant(1e5)),
    "gamma curvature": slope(slope(gamma_square))(2 * one),
    "gamma curvature in a graph": traced(slope(slope(gamma_square)))(2 * one)(2 * one),
    "rate curvature": slope(slope(lambda rate: moment(tfd.Gamma(3 * one, rate), 1)))(one),
    "beta curvature": slope(slope(lambda a: moment(tfd.Beta(a, one), 1)))(one),
    "truncated sample": slope(lambda m: moment(tfd.TruncatedNormal(m, one, -one, one), 1))(one / 2),
    "half normal": slope(lambda s: tfd.TruncatedNormal(0 * one, s, 0, 1e999).log_prob(2))(one),
}
try:
    with tfgrads.enabled(exclude=["tfp.distributions.Gamma"]):
        slope(slope(gamma_square))(2 * one)
except LookupError as error:
    found["refuses without its rule"] = "tfgrads.random.gamma" in str(error)
print(json.dumps({name: float(value) for name, value in found.items()}))
"""


@pytest.mark.slow
def test_gamma_and_truncated_normal():
    found = json.loads(python("-c", PROGRAM).stdout)
    curvature = oracle.derivative(gamma.lower, [0, 0], 2, 1)
    assert found["cdf curvature"] == pytest.approx(float(curvature), rel=1e-8)
    assert found["cdf at 0"] == 0
    assert found["gamma sample"] == pytest.approx(5, abs=0.06)
    assert found["truncated sample"] == pytest.approx(stats.truncnorm.var(-1.5, 0.5), abs=0.003)
    assert found["half normal"] == pytest.approx(3)
    assert found["large shape"] == pytest.approx(1, abs=1e-4)
    assert found["gamma curvature"] == pytest.approx(2, abs=0.02)
    assert found["gamma curvature in a graph"] == pytest.approx(2, abs=0.02)
    assert found["rate curvature"] == pytest.approx(6, abs=0.06)
    assert found["beta curvature"] == pytest.approx(-0.25, abs=0.005)
    assert found["refuses without its rule"] == 1


QUANTILES = """
import json
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd
import tfgrads.register
from tests.support import modes

shape = tf.constant(2.0, tf.float64)
found = {}
for name, f in {
    "gamma": lambda a: tfd.Gamma(a, 1).quantile([0.9, 0.2]),
    "invgamma": lambda a: tfd.InverseGamma(a, 1).quantile([0.9, 0.2]),
    "beta": lambda a: tfd.Beta(a, 3).quantile([0.9, 0.2]),
    "beta cdf": lambda a: tfd.Beta(a, [3, 3]).cdf([0.9, 0.2]),
    "t cdf": lambda a: tfd.StudentT(a, 0, 1).cdf([0.9, 0.2]),
}.items():
    series = lambda a: tf.stack(tfgrads.directional_derivatives(f, a, 1.0, 2))
    second = modes.reverse(modes.reverse(f))
    found[name] = [*series(shape).numpy().sum(1), float(modes.graph(second)(shape))]
    with tfgrads.enabled(False):
        assert f(shape).numpy().sum() == found[name][0]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_quantiles_and_the_incomplete_beta_function():
    found, at = json.loads(python("-c", QUANTILES).stdout), [0.9, 0.2]
    for name, f in {
        "gamma": lambda a: stats.gamma.ppf(at, a),
        "invgamma": lambda a: stats.invgamma.ppf(at, a),
        "beta": lambda a: stats.beta.ppf(at, a, 3),
        "beta cdf": lambda a: stats.beta.cdf(at, a, 3),
        "t cdf": lambda a: stats.t.cdf(at, a),
    }.items():
        steps = np.linspace(-0.02, 0.02, 7)
        near = np.polynomial.Polynomial.fit(steps, [f(2 + h).sum() for h in steps], 6)
        expected = [near.deriv(order)(0) for order in (0, 1, 2, 2)]
        assert found[name] == pytest.approx(expected, rel=1e-7), name
