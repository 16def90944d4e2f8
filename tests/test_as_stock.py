"""Where stock is right, switching the rules on changes nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tfgrads
from tests.support import modes
from tests.table import elementwise

# Stock has no rule for these, or one that is wrong at ordinary points.
UNLIKE_STOCK = {"Mod", "TruncateMod", "ClipByValue"}
ROWS = [
    row
    for row in elementwise.ROWS
    if not row.label and row.op not in UNLIKE_STOCK and np.isrealobj(row.args[0])
]


def gradients(f, args, on, runner):
    def differentiate(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = f(*args)
        return tape.gradient(y, args, unconnected_gradients="zero")

    with tfgrads.enabled(on):
        return runner(differentiate)(*args)


def assert_as_stock(f, args, runner=lambda f: f):
    for ours, stock in zip(*(gradients(f, args, on, runner) for on in (True, False)), strict=True):
        assert type(ours) is type(stock)
        ours, stock = map(tf.convert_to_tensor, (ours, stock))
        assert ours.shape == stock.shape
        np.testing.assert_allclose(ours, stock, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
@given(data=st.data())
def test_at_ordinary_points_of_any_shapes(row, data):
    shapes = arrays.mutually_broadcastable_shapes(num_shapes=len(row.args), max_dims=3, min_side=0)
    shapes = data.draw(shapes).input_shapes
    if row.ops[0].endswith("Grad"):  # Fused kernels do not broadcast.
        shapes = [shapes[0]] * len(shapes)
    random = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    args = [
        tf.constant(random.uniform(np.min(x), np.max(x), shape), row.tensors()[0].dtype)
        for x, shape in zip(row.args, shapes, strict=True)
    ]
    assert_as_stock(row.f, args)


@pytest.mark.parametrize(
    "f",
    [
        tf.abs,
        tf.sign,
        tf.nn.relu,
        tf.nn.relu6,
        tf.nn.leaky_relu,
        tf.nn.elu,
        tf.nn.selu,
        lambda x: tf.maximum(x, 0) + 2 * tf.maximum(tf.zeros_like(x), x),
        lambda x: tf.minimum(x, 6) + 2 * tf.minimum(tf.zeros_like(x), x),
        lambda x: tf.clip_by_value(x, 0, 6),
        lambda x: x % 3,
    ],
)
def test_at_kinks_and_ties(f):
    assert_as_stock(f, [tf.constant([-1.0, 0.0, 6.0], tf.float64)])


@pytest.mark.parametrize("f", [tf.floor, tf.math.ceil, tf.round, lambda x: x // 2])
def test_piecewise_constant_ops_keep_their_none(f):
    x = tf.Variable(1.5)
    with tf.GradientTape() as tape:
        y = f(x)
    assert tape.gradient(y, x) is None


@pytest.mark.parametrize("runner", [lambda f: f, modes.graph], ids=["eager", "graph"])
@pytest.mark.parametrize(
    "combine", [tf.add, tf.subtract, tf.multiply, lambda a, b: a + 1, lambda a, b: a - b[0]]
)
def test_gradients_are_sparse_where_they_were(combine, runner):
    tables = [tf.random.stateless_normal([5, 2], [0, k], dtype=tf.float64) for k in range(2)]
    assert_as_stock(lambda a, b: tf.gather(combine(a, b), [3, 1, 3]), tables, runner)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keras_trains_as_before(jit_compile):
    random = np.random.default_rng(0)
    tokens, labels = random.integers(0, 20, (50, 4)), random.integers(0, 3, 50)

    def trained(on):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                keras.layers.Embedding(20, 8),
                keras.layers.LayerNormalization(),
                keras.layers.Dense(8, activation="gelu"),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(8, activation="relu"),
                keras.layers.Dense(3, activation="softmax"),
            ]
        )
        optimizer = keras.optimizers.SGD(0.3)
        model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit_compile)
        with tfgrads.enabled(on):
            history = model.fit(tokens, labels, batch_size=25, epochs=5, shuffle=False, verbose=0)
        return history.history["loss"], model.get_weights()

    (losses, weights), (stock_losses, stock_weights) = trained(True), trained(False)
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, stock_losses, rtol=1e-5)
    for ours, stock in zip(weights, stock_weights, strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4)
