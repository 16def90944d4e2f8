"""TensorFlow Probability gains our gradients wherever it uses the registry."""

import importlib.util
import json

import mpmath as mp
import pytest
from scipy import stats

from tests.support.process import python

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow_probability") is None, reason="needs the tfp extra"
)

IMPORTS = ["import tfgrads.register", "from tensorflow_probability import distributions as tfd"]
PROGRAM = """
import json
import tensorflow as tf
import tfgrads

def slope(f):
    return lambda x: tfgrads.value_and_gradient(f, x)[1]

def moment(distribution, power):
    return tf.reduce_mean(distribution.sample(100_000, seed=(1, 2)) ** power)

one = tf.constant(1, tf.float64)
gamma_square = lambda a: moment(tfd.Gamma(a, one), 2)
found = {
    "cdf curvature": slope(slope(lambda a: tfd.Gamma(a, one).cdf(1)))(2 * one),
    "cdf at 0": slope(lambda rate: tfd.Gamma(one / 2, rate).cdf(0))(one),
    "gamma sample": slope(gamma_square)(2 * one),
    "gamma sample curvature": slope(slope(gamma_square))(2 * one),
    "truncated sample": slope(lambda m: moment(tfd.TruncatedNormal(m, one, -one, one), 1))(one / 2),
    "half normal": slope(lambda s: tfd.TruncatedNormal(0 * one, s, 0, one / 0).log_prob(2))(one),
}
print(json.dumps({name: float(value) for name, value in found.items()}))
"""


@pytest.mark.parametrize("imports", [IMPORTS, IMPORTS[::-1]], ids=["before", "after"])
def test_gamma_and_truncated_normal(imports):
    found = json.loads(python("-c", "\n".join([*imports, PROGRAM])).stdout)
    curvature = mp.diff(lambda a: mp.gammainc(a, 0, 1, regularized=True), 2, 2)
    assert found["cdf curvature"] == pytest.approx(float(curvature), rel=1e-8)
    assert found["cdf at 0"] == 0
    assert found["gamma sample"] == pytest.approx(5, abs=0.06)
    assert found["truncated sample"] == pytest.approx(stats.truncnorm.var(-1.5, 0.5), abs=0.003)
    assert found["half normal"] == pytest.approx(3)
    # A documented limit: its own rule holds the sample fixed, so it misses the exact value, 2.
    assert found["gamma sample curvature"] > 2.2
