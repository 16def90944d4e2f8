import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.support import modes
from tfgrads import per_example_gradients, value_and_gradient

eager = lambda f: f
rng = np.random.default_rng(0)
X, Y = tf.constant(rng.normal(size=(10, 3))), tf.constant(rng.normal(size=10))


def one_by_one(loss, variables, batch):
    examples = zip(*batch, strict=True)
    rows = [value_and_gradient(lambda: loss(one), variables)[1] for one in examples]  # noqa: B023
    return [np.stack(list(map(tf.convert_to_tensor, x))) for x in zip(*rows, strict=True)]


@pytest.mark.parametrize("run", [eager, modes.xla, modes.dynamic])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_least_squares_and_the_gradient_of_their_norms(run, chunk_size):
    w = tf.Variable(rng.normal(size=3))
    loss = lambda one: (tf.reduce_sum(w * one["x"]) - one["y"]) ** 2 / 2

    def both(x, y):
        with tf.GradientTape() as tape:
            found = per_example_gradients(loss, {"w": w}, {"x": x, "y": y}, chunk_size=chunk_size)
            norms = tf.reduce_sum(found["w"] ** 2) / 2
        return found["w"], tape.gradient(norms, w)

    gradients, slope = run(both)(X, Y)
    expected = (X.numpy() @ w.numpy() - Y.numpy())[:, None] * X.numpy()
    assert_allclose(gradients, expected, 1e-12)
    assert_allclose(slope, np.sum(X**2, 1) @ expected, 1e-12)


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.every_release
def test_a_convolutional_model(run, either_switch):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(2, 2, strides=2, padding="same", activation="relu"),
        keras.layers.Conv2D(2, 2, dilation_rate=2, padding="same"),
        keras.layers.MaxPool2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(3),
    ]
    model = keras.Sequential([keras.Input([7, 7, 1]), *layers])
    batch = rng.normal(size=(9, 7, 7, 1)).astype("float32"), np.arange(9) % 3
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    loss = lambda one: entropy(one[1], model(one[0][None])[0])
    found = run(lambda: per_example_gradients(loss, model.trainable_variables, batch))()
    for ours, expected in zip(
        found, one_by_one(loss, model.trainable_variables, batch), strict=True
    ):
        assert_allclose(ours, expected, 1e-4, 1e-6)


table, unused = tf.Variable(rng.normal(size=(4, 3))), tf.Variable(1.0)
cube_as_slope = tf.custom_gradient(lambda x: (x, lambda g: g * x**3))
LOSSES = {
    "embedding": lambda x, k: tf.reduce_sum(tf.gather(table, k) ** 2 * x),
    "branch": lambda x, k: tf.cond(k > 1, lambda: table[0, 0] * x[0], lambda: table[1, 1] ** 2),
    "own length": lambda x, k: tf.reduce_sum(table[:k] ** 2 * x),
    "custom rule": lambda x, k: tf.reduce_sum(cube_as_slope(table * x)),
}


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("name", LOSSES)
def test_against_a_loop(name, run):
    loss, batch = lambda one: LOSSES[name](*one), (X, tf.range(10) % 4)
    found, zeros = run(lambda: per_example_gradients(loss, [table, unused], batch))()
    assert_allclose(found, one_by_one(loss, [table], batch)[0], 1e-12)
    assert_allclose(zeros, np.zeros(10))


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_each_example_draws_its_own_noise(run):
    loss = lambda one: unused * tf.random.normal([])
    assert len(np.unique(run(lambda: per_example_gradients(loss, unused, X))())) == 10


@pytest.mark.parametrize("run", [eager, modes.graph, modes.dynamic])
def test_a_side_effect_happens_once_for_each_example(run):
    calls = tf.Variable(0.0)
    loss = lambda one: unused * calls.assign_add(1.0)
    assert_allclose(run(lambda x: per_example_gradients(loss, unused, x))(X), np.arange(1, 11))


@pytest.mark.parametrize("run", [eager, modes.dynamic])
def test_an_empty_batch(run):
    loss = lambda x: tf.reduce_sum(table * x)
    assert run(lambda x: per_example_gradients(loss, table, x))(X[:0]).shape == (0, 4, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda x: table * x, table, X), ValueError, "loss must return a real scalar"),
        ((tf.reduce_sum, [1.0], X), TypeError, r"variables\[0\] must be a float variable"),
        ((tf.reduce_sum, table, (X, Y[:3])), ValueError, r"batch\[1\] has 3 examples"),
        ((tf.reduce_sum, table, 1.0), ValueError, "leading axis"),
        ((tf.reduce_sum, table, []), ValueError, "at least one tensor"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        per_example_gradients(*arguments)
