"""With `batch_dims`, examples that affect one another are refused, and all others accepted."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tests.support.settings import checking_numerics
from tfgrads._transforms import separation

rng = np.random.default_rng(0)
X = tf.constant(rng.normal(size=(6, 3)), tf.float32)
each = lambda f: lambda x: tf.reduce_sum(f(x) ** 3, -1)
TRANSFORMS = {
    "rows": lambda f, x: tfgrads.jacobian(f, x, 1),
    "columns": lambda f, x: tfgrads.jacobian(lambda x: tf.tile(f(x), [1, 2]), x, 1),
    "hessian": lambda f, x: tfgrads.hessian(each(f), x, 1),
    "diagonal": lambda f, x: tfgrads.diag_jacobian(f, x, 1),
    "laplacian": lambda f, x: tfgrads.laplacian(each(f), x, 1),
}
normalization = keras.layers.BatchNormalization()
normalization.build(X.shape)
ONE_PAIR = np.eye(6, dtype="float32") + np.outer(np.arange(6) == 1, np.arange(6) == 3).astype("f")
INTERACTING = {
    "batch normalization": lambda x: normalization(x, training=True),
    "running sum": tf.cumsum,
    "one pair": lambda x: tf.matmul(ONE_PAIR, x),
    "weakly": lambda x: x + 0.02 * tf.reduce_mean(x, 0),
}


@pytest.mark.parametrize("name", INTERACTING)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_examples_that_interact(transform, name):
    with pytest.raises(ValueError, match=r"batch_dims .* affect one another"):
        TRANSFORMS[transform](INTERACTING[name], X)


@pytest.mark.every_release
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_graph_raises_and_xla_gives_nan(transform):
    run = lambda x: TRANSFORMS[transform](lambda x: x - tf.reduce_mean(x, 0), x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="affect one another"):
        modes.dynamic(run)(X)
    assert np.isnan(modes.xla(run)(X)).all()


def test_an_interaction_of_second_order_alone():
    with pytest.raises(ValueError, match="affect one another"):
        tfgrads.laplacian(lambda x: x * tf.reduce_mean(x, 0), tf.zeros([4, 2]), 1)


def test_an_infinite_slope_hides_no_interaction():
    with pytest.raises(ValueError, match="affect one another"):
        tfgrads.jacobian(lambda x: tf.sqrt(x) + tf.cumsum(x), tf.abs(X) * [0, 1, 1], 1)


def softmax_by_the_largest_of_all(x):
    shifted = tf.exp(x - tf.reduce_max(x))
    return shifted / tf.reduce_sum(shifted, -1, keepdims=True)


clipped = tf.custom_gradient(lambda x: (x, lambda g: tf.clip_by_value(g, 0, 0.5)))
APART = {
    "inference": normalization,
    "dropout": lambda x: tf.nn.dropout(x, 0.5),
    "cancelling": lambda x: x * 0 + tf.reduce_sum(tf.nn.softmax(x), -1, keepdims=True),
    "shared shift": softmax_by_the_largest_of_all,
    "infinite slope": lambda x: tf.sqrt(tf.abs(x) * [0, 1, 1] + x - tf.stop_gradient(x)),
    "half precision": lambda x: tf.cast(tf.tanh(tf.cast(x, tf.bfloat16) * 3), x.dtype),
    "clipped gradient": lambda x: tf.sin(clipped(x)),
    "wide range": lambda x: x * 10.0 ** np.arange(-9, 9, 3, dtype="f")[:, None],
}


@pytest.mark.parametrize("name", APART)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_examples_that_only_seem_to_interact(transform, name, monkeypatch):
    monkeypatch.setattr(separation, "_keeps_pieces", lambda *_: False)  # So that the passes decide.
    assert TRANSFORMS[transform](APART[name], X).shape[0] == 6


@pytest.mark.parametrize("run", [modes.graph, modes.xla])
def test_a_rule_that_is_not_linear_in_a_graph(run):
    found = run(lambda x: tfgrads.jacobian(clipped, x, 1))(X)
    assert_allclose(found, np.tile(np.eye(3) / 2, [6, 1, 1]))


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
def test_the_check_does_not_alarm_check_numerics(run):
    with checking_numerics():
        assert_allclose(run(lambda x: tfgrads.diag_jacobian(tf.sin, x, 1))(X), np.cos(X), 1e-5)


def test_it_costs_one_more_pass():
    calls = []
    counted = tf.custom_gradient(lambda x: (x, lambda g: calls.append(g) or g))
    tfgrads.jacobian(lambda x: tf.sin(counted(x)), X, 1)
    assert len(calls) == 3 + 1


@pytest.mark.every_release
@pytest.mark.parametrize(
    "steps",
    [
        "reverse graph",
        "forward graph",
        "graph reverse",
        "xla reverse",
        "graph forward",
        "symbolic session",
    ],
)
def test_a_checked_result_is_differentiable(steps):
    slope = modes.mix(lambda x: tfgrads.diag_jacobian(lambda x: x * x * x, x, 1), steps)(X)
    assert_allclose(slope, 6 * X, 1e-5)


@pytest.mark.parametrize("run", [modes.graph, modes.xla])
def test_through_a_loop(run):
    f = lambda x: tf.while_loop(lambda _: True, lambda y: [y * x], [x], maximum_iterations=2)[0]
    found = run(lambda x: tfgrads.jacobian(f, x, 1))(X)
    assert_allclose(found, tf.linalg.diag(3 * X**2), 1e-5)


def with_its_own_tape(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(x)
    return y, lambda g: tape.gradient(y, x, g)


ONCE_ONLY = {
    "py_function": lambda x: tf.reshape(tf.py_function(tf.sin, [x], x.dtype), x.shape),
    "own tape": tf.custom_gradient(with_its_own_tape),
}


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize("name", ONCE_ONLY)
def test_one_row_through_a_rule_that_runs_only_once(name, run):
    f, x = ONCE_ONLY[name], X[:, 0]
    both = lambda x: [tfgrads.jacobian(f, x, 1), tfgrads.diag_jacobian(f, x, 1)]
    assert_allclose(run(both)(x), [np.cos(x)] * 2, 1e-5)
