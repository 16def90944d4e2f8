"""The op table: a pattern that is found at one point covers the dense derivative at others."""

import pytest
import tensorflow as tf

import tfgrads
from tests.support import checks
from tests.support.compare import largest
from tests.support.problem import Problem, weights
from tests.support.settings import without_op_tracebacks
from tests.table import ROWS
from tfgrads._calls.layout import Layout

BY_NAME = {row.name: row for row in ROWS}
# TensorFlow cannot differentiate a function that holds these, in a graph.
UNTRACEABLE = {"ResourceGather", "Mul-constants"}
MOST_NUMBERS = 600  # For the dense reference.


@pytest.fixture(autouse=True, scope="module")
def rules_on():
    with tfgrads.enabled(), without_op_tracebacks():
        yield


def cases():
    for row in ROWS:
        if "first_order" in row.skip and "higher_orders" in row.skip and row.corner:
            continue  # It draws anew at each call, or has no gradient.
        if row.name in UNTRACEABLE:
            continue
        is_plain = not (row.label or row.corner or row.compiles_kernels)
        yield pytest.param(row.name, "jacobian", marks=[] if is_plain else [pytest.mark.slow])
        if is_plain and row.name != "CTCLoss":
            yield pytest.param(row.name, "hessian", marks=[pytest.mark.slow])


@pytest.mark.parametrize(("row_name", "kind"), list(cases()))
def test_row(row_name, kind):
    p = Problem(BY_NAME[row_name])
    inputs, outputs = Layout(p.args, tf.float64), Layout(p.values, tf.float64)
    x = inputs.join(p.args)
    if x.shape[0] + outputs.join(p.values).shape[0] > MOST_NUMBERS:
        pytest.skip("the dense derivative is large")
    vector = lambda x: outputs.join(p.row.outputs(*inputs.split(x)))
    f = vector if kind == "jacobian" else lambda x: tf.reduce_sum(tf.sin(vector(x) + 1))
    derivative = getattr(tfgrads.sparse, kind)(f, tf.TensorSpec(x.shape, x.dtype))
    for point in (x, x * (1 + 1e-3 * weights(x, 5))):
        expected = getattr(tfgrads, kind)(f, point)
        found, noise = tf.sparse.to_dense(derivative(point)), 64 * p.eps * largest(expected)
        assert not (abs(expected.numpy()) > noise)[~derivative.pattern.toarray()].any()
        checks.run(lambda _, close, a=found, b=expected, n=noise: close(a, b, noise=n), p)
