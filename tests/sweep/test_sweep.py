"""Every differentiable public function of TensorFlow and Keras, at generic and special points."""

import pytest
import tensorflow as tf

import tfgrads
from tests.sweep import calls, lines

# Where a function's derivative is not the one that differences give, and why.
EXCEPTIONS = {
    "keras.ops.stop_gradient": "that is its purpose",
    "keras.ops.view": "a bitcast has no rule, and raises",
    "keras.losses.hinge": "labels of 0 become −1 only if all are exactly 0 or 1",
    "keras.losses.squared_hinge": "the same",
}
pytestmark = pytest.mark.usefixtures("keras_in_double")

NAMES = calls.names()


def verdicts(name):
    f, shapes = calls.on_tensors(name)
    points = lines.points(shapes)
    if lines.summed(f(*map(tf.constant, points["a generic point"]))) is None:
        return {}
    scalar = lambda *xs: lines.summed(f(*xs))
    return {where: lines.verdict(scalar, point) for where, point in points.items()}


def faults(found):
    return {where: v for where, v in found.items() if v not in (lines.RIGHT, lines.NOT_SMOOTH)}


@pytest.mark.parametrize("row_name", NAMES)
def test_function(row_name):
    found = verdicts(row_name)
    if row_name in EXCEPTIONS:
        assert faults(found)
    elif found:
        assert not faults(found)
        assert found["a generic point"] == lines.RIGHT


def test_the_sweep_is_wide():
    assert len(NAMES) > 700


@pytest.mark.parametrize(
    ("name", "where", "fault"),
    [
        ("tf.nn.weighted_cross_entropy_with_logits", "0 in argument 1", "order 1"),
        ("tf.experimental.numpy.sinc", "0", "order 2"),
        ("tf.linalg.pinv", "the identity", "order 1"),
    ],
)
def test_it_finds_what_stock_has_wrong(name, where, fault):
    with tfgrads.enabled(exclude=[name]):
        assert verdicts(name)[where].startswith(fault)
